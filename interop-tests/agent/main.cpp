// accl-agent: serves one session for one FPGA rank, and exits (G1, G8).

#include <getopt.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstdlib>
#include <iostream>
#include <optional>
#include <set>
#include <sstream>
#include <system_error>
#include <thread>

#include <mpi.h>

#include "agent.hpp"

namespace {

constexpr size_t kMaxLineBytes = 1 << 30;
// How long the driver has to wind down once the client has gone.
constexpr auto kGrace = std::chrono::seconds(5);

constexpr char kUsage[] = R"(Usage: accl-agent --listen HOST:PORT --design DESIGN [OPTIONS]

Makes the calls of one FPGA rank for `accl conform` or `accl bench`. Whoever reaches
HOST:PORT controls the FPGA, so listen on a network that you trust.

  --design DESIGN  udp, tcp, cyt_tcp, cyt_rdma, or emulator for a running cclo_emu -b
  --xclbin FILE    The bitstream, for udp and tcp
  --device N       The card, for udp and tcp [default: 0]
  --rsfec          Turn RS-FEC on, for udp
  --stock-setup    For tcp: connect through upstream's initialize_accl. Unless you have
                   patched it, it guesses the session numbers, and data can go astray
)";

Options parse(int argc, char **argv) {
  const option flags[] = {{"listen", required_argument, nullptr, 'l'}, {"design", required_argument, nullptr, 'd'},
                          {"xclbin", required_argument, nullptr, 'x'}, {"device", required_argument, nullptr, 'i'},
                          {"rsfec", no_argument, nullptr, 'r'},        {"help", no_argument, nullptr, 'h'},
                          {"stock-setup", no_argument, nullptr, 's'},  {nullptr, 0, nullptr, 0}};
  Options options;
  for (int flag; (flag = getopt_long(argc, argv, "h", flags, nullptr)) != -1;) {
    char *end = nullptr;
    switch (flag) {
      case 'l': options.listen = optarg; break;
      case 'd': options.design = optarg; break;
      case 'x': options.xclbin = optarg; break;
      case 'i': options.device = std::strtoul(optarg, &end, 10); break;
      case 'r': options.rsfec = true; break;
      case 's': options.stock_setup = true; break;
      case 'h': std::cout << kUsage; std::exit(0);
      default: throw std::invalid_argument("see --help");
    }
    if (end != nullptr && (end == optarg || *end != 0)) throw std::invalid_argument("--device takes a number");
  }
  const std::set<std::string> designs = {"udp", "tcp", "cyt_tcp", "cyt_rdma", "emulator"};
  if (optind < argc) throw std::invalid_argument(std::string("unexpected argument ") + argv[optind]);
  if (options.listen.find(':') == std::string::npos) throw std::invalid_argument("give --listen HOST:PORT");
  if (designs.count(options.design) == 0) throw std::invalid_argument("give --design udp, tcp, cyt_tcp, cyt_rdma or emulator");
  if ((options.design == "udp" || options.design == "tcp") && access(options.xclbin.c_str(), R_OK) != 0) {
    throw std::invalid_argument("--design " + options.design + " needs an --xclbin that can be read");
  }
  return options;
}

int checked(int result, const std::string &what) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), what);
  return result;
}

// Waits at `address` for the one client.
int accept_client(const std::string &address) {
  const size_t colon = address.rfind(':');
  addrinfo hints{}, *found = nullptr;
  hints.ai_family = AF_INET;
  hints.ai_socktype = SOCK_STREAM;
  if (const int error = getaddrinfo(address.substr(0, colon).c_str(), &address[colon + 1], &hints, &found)) {
    throw std::invalid_argument("--listen " + address + ": " + gai_strerror(error));
  }
  const int on = 1, door = checked(socket(AF_INET, SOCK_STREAM, 0), "socket");
  setsockopt(door, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  checked(bind(door, found->ai_addr, found->ai_addrlen), "cannot listen at " + address);
  freeaddrinfo(found);
  checked(listen(door, 1), "listen");
  std::cerr << "accl-agent listens at " << address << std::endl;
  const int client = checked(accept(door, nullptr, nullptr), "accept");
  close(door);
  setsockopt(client, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  setsockopt(client, SOL_SOCKET, SO_KEEPALIVE, &on, sizeof on);
  return client;
}

// A call that hangs cannot be cancelled, so the end of the session must end the process.
void exit_after_hang_up(int client) {
  pollfd watched = {client, POLLRDHUP, 0};
  while (poll(&watched, 1, -1) <= 0) continue;
  std::this_thread::sleep_for(kGrace);
  std::cerr << "accl-agent: the session has ended, and a call has not; the FPGA needs a reset" << std::endl;
  std::_Exit(1);
}

// The client sends nothing after a request until it has the reply.
std::optional<std::string> read_line(int client) {
  std::string line;
  while (line.empty() || line.back() != '\n') {
    char bytes[1 << 16];
    const ssize_t length = recv(client, bytes, sizeof bytes, 0);
    if (length <= 0) return std::nullopt;
    if (line.size() + length > kMaxLineBytes) throw std::runtime_error("a request is too long");
    line.append(bytes, length);
  }
  return line;
}

class Session {
 public:
  explicit Session(const Options &options) : options_(options) {}

  Json::Value answer(const std::string &line) {
    Json::Value reply;
    try {
      Json::Value request;
      std::istringstream(line) >> request;
      reply = carry_out(request);
    } catch (const Unsupported &error) {
      reply["error"]["unsupported"] = error.what();
    } catch (const std::exception &error) {
      reply["error"]["failed"] = error.what();
    }
    return reply;
  }

 private:
  Json::Value carry_out(const Json::Value &request) {
    const std::string name = request["do"].asString();
    Json::Value reply = Json::objectValue;
    if (name == "setup" && setup_.isNull()) {
      check_setup(options_, request);
      setup_ = request;
      reply["device"] = options_.design == "emulator" ? "emulator" : "hardware";
      return reply;
    }
    if (name == "connect" && !setup_.isNull() && !rank_) {
      rank_.emplace(options_, setup_);
      return reply;
    }
    if (name == "communicator" && rank_) return rank_->communicator(request);
    if (name == "prepare" && rank_) return rank_->prepare(request);
    if (name == "run" && rank_) return rank_->run(request);
    if (name == "read" && rank_) return rank_->read();
    throw std::runtime_error("`" + name + "` is no request, or is out of turn");
  }

  const Options &options_;
  Json::Value setup_;
  std::optional<Rank> rank_;
};

void serve(const Options &options) {
  const int client = accept_client(options.listen);
  std::thread(exit_after_hang_up, client).detach();
  Session session(options);
  Json::StreamWriterBuilder one_line;
  one_line["indentation"] = "";
  while (const auto line = read_line(client)) {
    const std::string reply = Json::writeString(one_line, session.answer(*line)) + "\n";
    if (send(client, reply.data(), reply.size(), MSG_NOSIGNAL) != static_cast<ssize_t>(reply.size())) break;
  }
}

}  // namespace

int main(int argc, char **argv) {
  try {
    const Options options = parse(argc, argv);
    // Upstream's network set-up has MPI barriers.
    int threads = 0;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &threads);
    serve(options);
    MPI_Finalize();
    return 0;
  } catch (const std::exception &error) {
    std::cerr << "accl-agent: " << error.what() << std::endl;
    return dynamic_cast<const std::invalid_argument *>(&error) != nullptr ? 2 : 1;
  }
}
