#include "dtensor/collectives/internal/host/not_inherited.h"

#include <fcntl.h>
#include <pthread.h>

#include <mutex>
#include <set>

#include "dtensor/base/internal/descriptor.h"

namespace dtensor {
namespace {

struct WithheldFiles {
  static WithheldFiles& Get() {
    static WithheldFiles* const all = [] {
      auto* made = new WithheldFiles;
      pthread_atfork([] { Get().mutex.lock(); }, [] { Get().mutex.unlock(); }, ReplaceInChild);
      return made;
    }();
    return *all;
  }

  // Their numbers stay taken, since their owners may still close them.
  static void ReplaceInChild() {
    const Descriptor nothing(open("/dev/null", O_RDWR | O_CLOEXEC));
    for (const int file : Get().files) dup3(nothing.file(), file, O_CLOEXEC);
    Get().mutex.unlock();
  }

  std::mutex mutex;
  std::set<int> files;
};

}  // namespace

NotInherited::NotInherited(int file) : file_(file) {
  if (file_ < 0) return;
  const std::scoped_lock lock(WithheldFiles::Get().mutex);
  WithheldFiles::Get().files.insert(file_);
}

NotInherited::~NotInherited() {  // NOLINT(bugprone-exception-escape): the set exists already.
  if (file_ < 0) return;
  const std::scoped_lock lock(WithheldFiles::Get().mutex);
  WithheldFiles::Get().files.erase(file_);
}

}  // namespace dtensor
