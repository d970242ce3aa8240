#!/usr/bin/env bash
# Usage: mpirun.sh MPIRUN RANKS TEST. Runs a GoogleTest program on several ranks of this machine.
set -euo pipefail
mpirun=$1
ranks=$2
shift 2

# Open MPI's settings, which other MPIs ignore. It stays off the network.
export HOME=$TEST_TMPDIR
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
export OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,sm OMPI_MCA_mpi_yield_when_idle=1
export PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
export PRTE_MCA_hwloc_default_binding_policy=none
# Sandboxes number their processes alike and share /dev/shm, so two jobs would map the same files.
export OMPI_MCA_btl_sm_backing_directory=$TEST_TMPDIR PRTE_MCA_prte_tmpdir_base=$TEST_TMPDIR
# MPI keeps memory until the process ends.
export ASAN_OPTIONS=${ASAN_OPTIONS:-}:detect_leaks=0
# Open MPI's patches of mmap and munmap would overwrite AddressSanitizer's.
export OMPI_MCA_memory=^patcher

# Rank 0 writes the report, and the others speak only of failures.
others=(env -u XML_OUTPUT_FILE -u GTEST_OUTPUT -u TEST_PREMATURE_EXIT_FILE GTEST_BRIEF=1)
exec "$mpirun" -n 1 "$@" : -n $((ranks - 1)) "${others[@]}" "$@"
