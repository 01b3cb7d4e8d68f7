// accl-mpi-endpoints PROGRAM [ARGUMENT...]
//
// Runs a CPU rank, and takes its place in the exchange of RDMA endpoints that upstream's FPGA hosts make over
// MPI (Q6). So the rank itself needs no MPI. It finds this program at the Unix socket in ACCL_ENDPOINTS.

#include <spawn.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <thread>
#include <vector>

#include <mpi.h>

namespace {

using Endpoint = std::array<char, 64>;

// Sends the endpoint for each rank, and replaces it with the one that comes from there.
void exchange(std::vector<Endpoint> &endpoints, int own) {
  const std::vector<Endpoint> ours = endpoints;
  const int size = static_cast<int>(endpoints.size());
  const auto pass = [&](int from, int to) {
    if (own == from) MPI_Send(&ours[to], sizeof(Endpoint), MPI_CHAR, to, 0, MPI_COMM_WORLD);
    if (own == to) MPI_Recv(&endpoints[from], sizeof(Endpoint), MPI_CHAR, from, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Barrier(MPI_COMM_WORLD);
  };
  for (int low = 0; low < size; ++low) {
    for (int high = low + 1; high < size; ++high) {
      pass(low, high);
      pass(high, low);
      MPI_Barrier(MPI_COMM_WORLD);  // FPGA hosts set up their hardware before this one
    }
  }
}

// Serves one start-up of the rank.
void serve(int rank_socket) {
  int own = 0, size = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &own);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  // Room for one more shows a cluster that is too large.
  std::vector<Endpoint> endpoints(size + 1);
  const ssize_t bytes = size * sizeof(Endpoint);
  if (recv(rank_socket, endpoints.data(), bytes + 1, MSG_WAITALL) != bytes || endpoints[own] != Endpoint{}) {
    std::fprintf(stderr, "error: this is MPI rank %d of %d, and its cluster file or rank says otherwise\n", own, size);
    MPI_Abort(MPI_COMM_WORLD, 2);
  }
  endpoints.pop_back();
  exchange(endpoints, own);
  // A rank that has given up meanwhile has said why.
  send(rank_socket, endpoints.data(), bytes, MSG_NOSIGNAL);
}

[[noreturn]] void fail(const char *what, int error) {
  std::fprintf(stderr, "error: %s: %s\n", what, std::strerror(error));
  std::exit(2);
}

}  // namespace

int main(int argc, char **argv) {
  if (argc < 2) {
    std::fprintf(stderr, "usage: mpirun -n FPGAS HOST_PROGRAM : -n CPUS %s PROGRAM [ARGUMENT...]\n", argv[0]);
    return 2;
  }
  char folder[] = "/tmp/accl-endpoints-XXXXXX";
  if (mkdtemp(folder) == nullptr) fail(folder, errno);
  static const std::string home = folder, path = home + "/socket";
  std::atexit([] { unlink(path.c_str()), rmdir(home.c_str()); });
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  path.copy(address.sun_path, path.size());
  const int door = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (bind(door, reinterpret_cast<sockaddr *>(&address), sizeof address) != 0 || listen(door, 1) != 0) {
    fail(path.c_str(), errno);
  }

  setenv("ACCL_ENDPOINTS", path.c_str(), 1);
  pid_t child = 0;
  if (const int error = posix_spawnp(&child, argv[1], nullptr, nullptr, argv + 1, environ)) fail(argv[1], error);
  int threads = 0, status = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &threads);
  std::thread waiter([&] {
    while (waitpid(child, &status, 0) < 0 && errno == EINTR) {}
    if (status != 0) std::exit(WIFEXITED(status) ? WEXITSTATUS(status) : 1);  // mpirun then ends the job
    shutdown(door, SHUT_RDWR);
  });
  for (int rank_socket; (rank_socket = accept(door, nullptr, nullptr)) >= 0 || errno == EINTR;) {
    if (rank_socket < 0) continue;
    serve(rank_socket);
    close(rank_socket);
  }
  waiter.join();
  MPI_Finalize();
}
