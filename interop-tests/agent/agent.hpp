// The FPGA host's half of `accl conform` and `accl bench`. The protocol is in spec/agent.md.
#pragma once

#include <accl.hpp>
#include <json/json.h>

#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

// The command line.
struct Options {
  std::string listen;  // HOST:PORT
  std::string design;  // emulator, udp, tcp, cyt_tcp or cyt_rdma
  std::string xclbin;
  unsigned device = 0;
  bool rsfec = false;
  bool stock_setup = false;  // whether upstream's helper opens the connections of the tcp design
};

// A request that this rank has no way to carry out. Nothing was done.
struct Unsupported : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Throws unless `setup` is a cluster that this design can join (G2).
void check_setup(const Options &options, const Json::Value &setup);

// Brings up the network and the driver (G3).
std::unique_ptr<ACCL::ACCL> start_driver(const Options &options, const Json::Value &setup);

// Brings up a card of the tcp design, and gives each of `ranks` the session that leads to it (N6).
// The driver is not yet initialized.
std::unique_ptr<ACCL::ACCL> start_easynet(const Options &options, std::vector<ACCL::rank_t> &ranks, int own);

// A rank that has joined its cluster. Each method answers the request of its name.
class Rank {
 public:
  Rank(const Options &options, const Json::Value &setup);
  Json::Value communicator(const Json::Value &request);
  Json::Value prepare(const Json::Value &request);
  Json::Value run(const Json::Value &request);
  Json::Value read();

 private:
  struct Release {
    void operator()(ACCL::BaseBuffer *buffer) const;
  };
  // An operand of a call. It has no buffer if it is a stream.
  struct Operand {
    std::unique_ptr<ACCL::BaseBuffer, Release> buffer;
    ACCL::dataType type;
    size_t bytes;
    bool synced;  // whether it is copied to the device and back
  };
  struct Call {
    std::string op;
    unsigned comm, count, root, peer, tag, stream_id;
    ACCL::reduceFunction function;
    ACCL::dataType wire;
    Operand input, operand, output;
  };

  Operand allocate(const Json::Value &description);
  ACCL::ACCLRequest *make(const Call &call);
  ACCL::ACCLRequest *make_streamed(const Call &call);

  std::unique_ptr<ACCL::ACCL> accl_;
  bool card_, coyote_;
  unsigned communicators_ = 1;
  std::vector<Call> calls_;
};
