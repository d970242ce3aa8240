// Loads GPT-2 straight into tensor-parallel shards, over all ranks, and continues a list of tokens.
//
//   dtensor launch -n 2 -- gpt2 FOLDER 20 464,3139,286,4881,318 [LOGITS.safetensors]
//
// FOLDER holds openai-community/gpt2, or one of its larger siblings.

#include <iostream>
#include <sstream>

#include "gpt2.h"

namespace {

using namespace dtensor;

std::vector<int64_t> ParseNumbers(const std::string& text) {
  if (text.empty() || text.find_first_not_of("0123456789,") != std::string::npos ||
      ("," + text + ",").find(",,") != std::string::npos) {
    throw std::runtime_error("'" + text + "' isn't numbers with commas between");
  }
  std::vector<int64_t> numbers;
  std::istringstream words(text);
  for (std::string word; std::getline(words, word, ',');) numbers.push_back(std::stoll(word));
  return numbers;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 4 && argc != 5)
    throw std::runtime_error("usage: gpt2 FOLDER COUNT TOKEN,TOKEN,... [LOGITS.safetensors]");
  const int64_t count = ParseNumbers(argv[2])[0];
  const std::vector<int64_t> prompt = ParseNumbers(argv[3]);
  const std::unique_ptr<World> world = OrThrow(JoinWorld());
  const DeviceMesh mesh = OrThrow(DeviceMesh::Create({{"tp", world->size()}}));

  gpt2::Model model(*world, OrThrow(Checkpoint::Open(argv[1])));
  nn::Parallelize(model, mesh, gpt2::Plan());
  model.Load(argv[1]);

  const NoGradScope no_grad;
  const StrictScope strict;
  DTensor logits = model(OrThrow(DTensor::FromWhole(
      *world, Tensor::FromVector({std::ssize(prompt)}, prompt), nn::BatchLayout(mesh))));
  if (argc == 5) {
    const Tensor whole = OrThrow(logits.FullTensor());
    if (world->rank() == 0) OrThrow(WriteSafetensors(argv[4], {{"logits", whole}}));
  }
  for (int64_t i = 1; i <= count; ++i) {
    const DTensor token = gpt2::LikeliestNext(logits);
    if (world->rank() == 0)
      std::cout << token.local().At({0}).ToInteger() << (i < count ? "," : "\n");
    if (i < count) logits = model(token);
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << std::string(error.what()) + "\n";
  return 1;
}
