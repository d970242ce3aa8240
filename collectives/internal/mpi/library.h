#pragma once

#include <mpi.h>

#include "absl/status/status.h"
#include "dtensor/base/internal/shared_library.h"

// mpi.h, for a library that is loaded on first use. Linking it would cost every program that never
// uses MPI: the UCX under it takes 0.4 s to start, and patches mmap and signals as it does.
namespace dtensor::mpi {

// Uses the MPI that the program has linked itself, or else loads the one of the build. Call it
// before anything below.
absl::Status LoadLibrary();
void* FindSymbol(const char* name);

}  // namespace dtensor::mpi

#define DT_MPI_SYMBOL(symbol)                                         \
  [] {                                                                \
    static void* const address = ::dtensor::mpi::FindSymbol(#symbol); \
    return address;                                                   \
  }()
#define DT_MPI_FUNCTION(name) DT_LAZY_FUNCTION(::dtensor::mpi::FindSymbol, name)

// Open MPI's handles are the addresses of its variables.
#ifdef OMPI_PREDEFINED_GLOBAL
#undef OMPI_PREDEFINED_GLOBAL
#define OMPI_PREDEFINED_GLOBAL(type, global) static_cast<type>(DT_MPI_SYMBOL(global))
#endif

// A function that isn't listed fails to link.
#ifndef MPI_Comm_f2c
#define MPI_Comm_f2c DT_MPI_FUNCTION(MPI_Comm_f2c)
#endif
#define MPI_Cancel DT_MPI_FUNCTION(MPI_Cancel)
#define MPI_Comm_free DT_MPI_FUNCTION(MPI_Comm_free)
#define MPI_Comm_idup DT_MPI_FUNCTION(MPI_Comm_idup)
#define MPI_Comm_rank DT_MPI_FUNCTION(MPI_Comm_rank)
#define MPI_Comm_set_errhandler DT_MPI_FUNCTION(MPI_Comm_set_errhandler)
#define MPI_Comm_size DT_MPI_FUNCTION(MPI_Comm_size)
#define MPI_Comm_test_inter DT_MPI_FUNCTION(MPI_Comm_test_inter)
#define MPI_Error_string DT_MPI_FUNCTION(MPI_Error_string)
#define MPI_Finalize DT_MPI_FUNCTION(MPI_Finalize)
#define MPI_Finalized DT_MPI_FUNCTION(MPI_Finalized)
#define MPI_Get_count DT_MPI_FUNCTION(MPI_Get_count)
#define MPI_Iallgather DT_MPI_FUNCTION(MPI_Iallgather)
#define MPI_Init_thread DT_MPI_FUNCTION(MPI_Init_thread)
#define MPI_Initialized DT_MPI_FUNCTION(MPI_Initialized)
#define MPI_Iprobe DT_MPI_FUNCTION(MPI_Iprobe)
#define MPI_Irecv DT_MPI_FUNCTION(MPI_Irecv)
#define MPI_Isend DT_MPI_FUNCTION(MPI_Isend)
#define MPI_Issend DT_MPI_FUNCTION(MPI_Issend)
#define MPI_Query_thread DT_MPI_FUNCTION(MPI_Query_thread)
#define MPI_Recv DT_MPI_FUNCTION(MPI_Recv)
#define MPI_Request_free DT_MPI_FUNCTION(MPI_Request_free)
#define MPI_Test DT_MPI_FUNCTION(MPI_Test)
#define MPI_Testsome DT_MPI_FUNCTION(MPI_Testsome)
