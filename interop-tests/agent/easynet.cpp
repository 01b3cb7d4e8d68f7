// Start-up of the tcp design. Upstream's helper drops the session numbers that the card's engine
// reports, so its rank table is right only by luck (N6).

#include <mpi.h>

#include "agent.hpp"

namespace {

using Operation = ACCL::tcpSessionHandlerOperation;

// The memory banks of upstream's reference designs.
constexpr int kCallBank = 0, kReceiveBank = 1, kEngineBank = 6;
constexpr size_t kEngineBufferBytes = 64 << 20;

// The kernel that has the engine listen and dial.
class SessionHandler {
 public:
  SessionHandler(const xrt::device &device, const xrt::uuid &bitstream)
      : kernel_(device, bitstream, "tcp_session_handler:{session_handler_0}", xrt::kernel::cu_access_mode::exclusive) {}

  void listen(const ACCL::rank_t &rank) { ask(Operation::OPEN_PORT, rank, "listen on the port of"); }

  // Returns the connection's session number.
  int dial(const ACCL::rank_t &rank) {
    ask(Operation::OPEN_CONNECTION, rank, "connect to");
    return kernel_.read_register(kSessionRegister) & 0xffff;
  }

 private:
  static constexpr int kIpArgument = 0, kPortArgument = 1, kOperationArgument = 4;
  static constexpr uint32_t kSessionRegister = 0x28, kSuccessRegister = 0x30;

  void ask(Operation operation, const ACCL::rank_t &rank, const std::string &what) {
    xrt::run run(kernel_);
    run.set_arg(kIpArgument, static_cast<uint32_t>(ACCL::ip_encode(rank.ip)));
    run.set_arg(kPortArgument, static_cast<uint16_t>(rank.port));
    run.set_arg(kOperationArgument, static_cast<uint32_t>(operation));
    run.start();
    run.wait();
    if ((kernel_.read_register(kSuccessRegister) & 0xff) == 0) {
      throw std::runtime_error("the card could not " + what + " " + rank.ip + ":" + std::to_string(rank.port));
    }
  }

  xrt::kernel kernel_;
};

// The engine uses it until the card is reset, so it is never freed.
xrt::bo &engine_buffer(xrt::device &device) {
  auto *buffer = new xrt::bo(device, kEngineBufferBytes, kEngineBank);
  buffer->sync(XCL_BO_SYNC_BO_TO_DEVICE);
  return *buffer;
}

}  // namespace

std::unique_ptr<ACCL::ACCL> start_easynet(const Options &options, std::vector<ACCL::rank_t> &ranks, int own) {
  constexpr auto kExclusive = xrt::kernel::cu_access_mode::exclusive;
  xrt::device device(options.device);
  const xrt::uuid bitstream = device.load_xclbin(options.xclbin);
  xrt::ip cclo(device, bitstream, "ccl_offload:{ccl_offload_0}");
  xrt::kernel hostctrl(device, bitstream, "hostctrl:{hostctrl_0_0}", kExclusive);

  // The arguments are the card's address, the number that gives its MAC address, an address to look up
  // by ARP, and the buffers for sending and receiving.
  const uint32_t ip = ACCL::ip_encode(ranks.at(own).ip);
  xrt::kernel engine(device, bitstream, "network_krnl:{poe_0}", kExclusive);
  engine(ip, static_cast<uint32_t>(own), ip, engine_buffer(device), engine_buffer(device));
  MPI_Barrier(MPI_COMM_WORLD);

  SessionHandler sessions(device, bitstream);
  sessions.listen(ranks.at(own));
  MPI_Barrier(MPI_COMM_WORLD);
  for (int rank = 0; rank < static_cast<int>(ranks.size()); rank++) {
    if (rank != own) ranks[rank].session_id = sessions.dial(ranks[rank]);
  }
  return std::make_unique<ACCL::ACCL>(device, cclo, hostctrl, kCallBank, std::vector<int>{kReceiveBank});
}
