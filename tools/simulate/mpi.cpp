// The functions of MPI that a step calls, as the real library declares them. So the program's own libraries
// run under SMPI without being compiled again.
#include <mpi.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

#include "smpi.hpp"

namespace {

namespace smpi = lockstep::simulate::smpi;

// A handle is a number in MPICH, and a pointer in Open MPI.
template <class To, class From>
To convert_handle(From from) {
  return (To)(std::intptr_t)from;  // NOLINT
}

smpi::Comm simulated(MPI_Comm comm) {
  if (comm == MPI_COMM_WORLD) return smpi::kWorld;
  return comm == MPI_COMM_SELF ? smpi::kSelf : convert_handle<smpi::Comm>(comm);
}

template <class T>
int answer(T* place, int value) {
  *place = convert_handle<T>(value);
  return MPI_SUCCESS;
}

std::vector<MPI_User_function*> operations;

// NOLINTNEXTLINE(readability-non-const-parameter): MPI's signature
void take_larger(void* terms, void* largest, int* count, MPI_Datatype* /*type*/) {
  auto* const values = static_cast<std::int64_t*>(largest);
  for (int i = 0; i < *count; ++i) values[i] = std::max(values[i], static_cast<std::int64_t*>(terms)[i]);
}

// NOLINTNEXTLINE(readability-non-const-parameter): MPI's signature
void add_words(void* terms, void* sums, int* count, MPI_Datatype* /*type*/) {
  for (int at = 0; at < *count; ++at)
    static_cast<std::uint64_t*>(sums)[at] += static_cast<std::uint64_t*>(terms)[at];
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): they differ between libraries
int MPI_Comm_rank(MPI_Comm comm, int* rank) { return answer(rank, smpi::rank_in(simulated(comm))); }
int MPI_Comm_size(MPI_Comm comm, int* size) { return answer(size, smpi::size_of(simulated(comm))); }
int MPI_Comm_dup(MPI_Comm comm, MPI_Comm* copy) { return answer(copy, smpi::duplicate(simulated(comm))); }
int MPI_Comm_free(MPI_Comm* /*comm*/) { return MPI_SUCCESS; }

int MPI_Comm_idup(MPI_Comm comm, MPI_Comm* copy, MPI_Request* request) {
  MPI_Comm_dup(comm, copy);
  return answer(request, smpi::kFinished);
}

int MPI_Comm_split(MPI_Comm comm, int colour, int key, MPI_Comm* part) {
  return answer(part, smpi::split(simulated(comm), colour, key));
}

int MPI_Isend(const void* /*data*/, int bytes, MPI_Datatype /*type*/, int to, int tag, MPI_Comm comm,
              MPI_Request* request) {
  return answer(request, smpi::send(bytes, to, tag, simulated(comm)));
}

int MPI_Irecv(void* /*data*/, int bytes, MPI_Datatype /*type*/, int from, int tag, MPI_Comm comm,
              MPI_Request* request) {
  return answer(request, smpi::receive(bytes, from, tag, simulated(comm)));
}

int MPI_Test(MPI_Request* request, int* done, MPI_Status* /*status*/) {
  return answer(done, smpi::test(convert_handle<smpi::Request>(*request)) ? 1 : 0);
}

// It is called only to move messages along, which here move by themselves.
int MPI_Iprobe(int /*from*/, int /*tag*/, MPI_Comm /*comm*/, int* found, MPI_Status* /*status*/) {
  return answer(found, 0);
}

int MPI_Ibarrier(MPI_Comm comm, MPI_Request* request) {
  smpi::barrier(simulated(comm));
  return answer(request, smpi::kFinished);
}

int MPI_Ibcast(void* data, int bytes, MPI_Datatype /*type*/, int root, MPI_Comm comm, MPI_Request* request) {
  smpi::broadcast(data, bytes, root, simulated(comm));
  return answer(request, smpi::kFinished);
}

int MPI_Iallgather(const void* mine, int bytes, MPI_Datatype /*type*/, void* all, int /*bytes_each*/,
                   MPI_Datatype /*type_of_all*/, MPI_Comm comm, MPI_Request* request) {
  smpi::all_gather(mine, all, bytes, simulated(comm));
  return answer(request, smpi::kFinished);
}

// The handle of a record's type is its size, and that of an operation is its place in a list.
int MPI_Type_contiguous(int bytes, MPI_Datatype /*byte*/, MPI_Datatype* record) {
  return answer(record, bytes);
}
int MPI_Type_commit(MPI_Datatype* /*record*/) { return MPI_SUCCESS; }
int MPI_Type_free(MPI_Datatype* /*record*/) { return MPI_SUCCESS; }

int MPI_Op_create(MPI_User_function* add, int /*commute*/, MPI_Op* op) {
  operations.push_back(add);
  return answer(op, static_cast<int>(operations.size()) - 1);
}
int MPI_Op_free(MPI_Op* /*op*/) { return MPI_SUCCESS; }

int MPI_Iallreduce(const void* mine, void* result, int count, MPI_Datatype type, MPI_Op op, MPI_Comm comm,
                   MPI_Request* request) {
  const bool is_maximum = op == MPI_MAX && type == MPI_INT64_T;
  const bool is_sum = op == MPI_SUM && type == MPI_UINT64_T;
  MPI_User_function* const add = is_maximum ? take_larger
                                 : is_sum   ? add_words
                                            : operations.at(convert_handle<std::size_t>(op));
  const int bytes = count * (is_maximum || is_sum ? int{sizeof(std::int64_t)} : convert_handle<int>(type));
  if (mine != MPI_IN_PLACE) std::memcpy(result, mine, bytes);
  smpi::allreduce(
      result, bytes, [&](void* terms, void* sums) { add(terms, sums, &count, &type); }, simulated(comm));
  return answer(request, smpi::kFinished);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
