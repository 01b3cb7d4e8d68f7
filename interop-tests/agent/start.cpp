// From the cluster's settings to a running driver, on each of upstream's designs.

#include <accl_network_utils.hpp>

#include <map>

#include <mpi.h>

#include "agent.hpp"

namespace {

namespace utils = accl_network_utils;

// The firmware's own eager limit, which initialize() does not change on a card (V2).
constexpr unsigned kCardEagerLimit = 32768;

// Where Coyote's CCLO addresses reach the count of the next call.
constexpr ACCL::addr_t kCoyoteCount = 0x2000 + ACCL::HOSTCTRL_ADDR::LEN;

// initialize() makes whatever count it finds there the eager limit (V3).
std::unique_ptr<ACCL::ACCL> coyote_driver(ACCL::CoyoteDevice *device, unsigned eager) {
  device->write(kCoyoteCount, eager);
  return std::make_unique<ACCL::ACCL>(device);
}

void require(bool holds, const std::string &reason) {
  if (!holds) throw std::runtime_error(reason);
}

// Upstream trades queue pairs through MPI, and takes each MPI rank to be the ACCL rank.
// mpi_endpoints.cpp plays a CPU rank's part in that.
bool mpi_world_is(const Json::Value &setup) {
  int rank = 0, size = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  return rank == setup["rank"].asInt() && static_cast<unsigned>(size) == setup["ranks"].size();
}

}  // namespace

void check_setup(const Options &options, const Json::Value &setup) {
  require(setup["version"] == 1, "its agent speaks version 1 of the protocol");
  require(setup["rank"].asUInt() < setup["ranks"].size(), "the rank is not in the cluster");
  const std::map<std::string, std::string> transports = {
      {"emulator", "emulator-"}, {"udp", "udp"}, {"tcp", "tcp"}, {"cyt_tcp", "tcp"}, {"cyt_rdma", "roce"}};
  const std::string transport = setup["transport"].asString();
  require(transport.rfind(transports.at(options.design), 0) == 0,
          "its agent has --design " + options.design + ", which cannot join the transport " + transport);
  require(options.design != "cyt_rdma" || mpi_world_is(setup),
          "on cyt_rdma all ranks must be under one mpirun in rank order, with CPU ranks behind accl-mpi-endpoints");

  const auto eager = setup["max_eager_bytes"].asUInt64();
  const std::string advice = ": leave max_eager_bytes out of the cluster file";
  if (options.design == "udp" || options.design == "tcp") {
    // A lower limit only makes the client refuse more calls, since these designs have no rendezvous (U1).
    require(eager <= kCardEagerLimit, "its card keeps an eager limit of " + std::to_string(kCardEagerLimit) +
                                          " whatever initialize() is given" + advice);
  } else if (options.design != "emulator") {
    require(eager == kCardEagerLimit || eager >= setup["rx_buffer_size"].asUInt64(),
            "the firmware takes no eager limit below rx_buffer_size" + advice);
  }
}

std::unique_ptr<ACCL::ACCL> start_driver(const Options &options, const Json::Value &setup) {
  std::vector<ACCL::rank_t> ranks;
  for (const auto &rank : setup["ranks"]) {
    const int session = static_cast<int>(ranks.size());
    ranks.push_back({rank["ip"].asString(), rank["port"].asInt(), session, rank["max_segment_size"].asUInt()});
  }
  const int own = setup["rank"].asInt();
  const unsigned count = setup["rx_buffer_count"].asUInt(), size = setup["rx_buffer_size"].asUInt();
  const unsigned eager = setup["max_eager_bytes"].asUInt();

  std::unique_ptr<ACCL::ACCL> accl;
  if (options.design == "emulator") {
    accl = std::make_unique<ACCL::ACCL>(ranks[0].port, own);
  } else if (options.design == "cyt_tcp") {
    auto *device = new ACCL::CoyoteDevice();  // the driver deletes it
    utils::configure_cyt_tcp(ranks, own, device);
    accl = coyote_driver(device, eager);
  } else if (options.design == "cyt_rdma") {
    auto *device = new ACCL::CoyoteDevice(ranks.size());
    utils::configure_cyt_rdma(ranks, own, device);
    accl = coyote_driver(device, eager);
  } else if (options.design == "tcp" && !options.stock_setup) {
    accl = start_easynet(options, ranks, own);
  } else {
    const auto design = options.design == "udp" ? utils::acclDesign::UDP : utils::acclDesign::TCP;
    // The helper would enlarge the buffers to a higher limit, which the card ignores anyway.
    return utils::initialize_accl(ranks, own, false, design, xrt::device(options.device), options.xclbin, count,
                                  size, size, options.rsfec);
  }
  accl->initialize(ranks, own, count, size, eager, setup["max_rendezvous_bytes"].asUInt());
  return accl;
}
