// Buffers and calls, on upstream's driver (G4 to G7).

#include <algorithm>
#include <charconv>
#include <chrono>
#include <cstring>
#include <map>

#include "agent.hpp"

using ACCL::dataType;

namespace {

constexpr size_t kMaxBufferBytes = 256 << 20;
constexpr unsigned kMaxCalls = 4096, kMaxRepeat = 10000;
constexpr int kFiller = 0xee;

// The driver's own copies to and from the device are left out, so that they are not timed.
constexpr bool kOnDevice = true;

dataType type_named(const std::string &name) {
  const std::map<std::string, dataType> types = {{"f16", dataType::float16},
                                                 {"f32", dataType::float32},
                                                 {"f64", dataType::float64},
                                                 {"i32", dataType::int32},
                                                 {"i64", dataType::int64}};
  const auto found = types.find(name);
  if (found == types.end()) throw Unsupported("it has no type " + name);
  return found->second;
}

void from_hex(const std::string &text, unsigned char *bytes, size_t room) {
  if (text.size() % 2 != 0 || text.size() / 2 > room) throw std::runtime_error("data does not fit its buffer");
  for (size_t at = 0; at < text.size(); at += 2) {
    const char *end = text.data() + at + 2;
    if (std::from_chars(end - 2, end, bytes[at / 2], 16).ptr != end) throw std::runtime_error("data is not hex");
  }
}

std::string to_hex(const unsigned char *bytes, size_t length) {
  std::string text;
  for (size_t at = 0; at < length; at++) {
    for (const int digit : {bytes[at] >> 4, bytes[at] & 15}) text += "0123456789abcdef"[digit];
  }
  return text;
}

}  // namespace

Rank::Rank(const Options &options, const Json::Value &setup)
    : accl_(start_driver(options, setup)),
      card_(options.design != "emulator"),
      coyote_(options.design.rfind("cyt_", 0) == 0) {}

Json::Value Rank::communicator(const Json::Value &request) {
  // These entries hold the sessions that start-up gave the ranks.
  const auto world = accl_->get_comm_group(ACCL::GLOBAL_COMM);
  std::vector<ACCL::rank_t> members;
  int own = -1;
  for (const auto &rank : request["ranks"]) {
    if (rank.asUInt() == accl_->get_comm_rank(ACCL::GLOBAL_COMM)) own = static_cast<int>(members.size());
    members.push_back(world.at(rank.asUInt()));
  }
  if (own < 0) throw std::runtime_error("this rank is not in the communicator");
  Json::Value reply;
  reply["comm"] = accl_->create_communicator(members, own);
  communicators_++;
  return reply;
}

Json::Value Rank::prepare(const Json::Value &request) {
  calls_.clear();
  size_t total = 0;
  for (const auto &call : request["calls"]) {
    for (const char *name : {"input", "operand", "output"}) total += call[name]["bytes"].asUInt();
    // V4.
    if (card_ && call["op"] == "nop") throw Unsupported("a card's driver turns nop into a reset, or into the call before it");
  }
  if (total > kMaxBufferBytes) throw Unsupported("its buffers take over " + std::to_string(kMaxBufferBytes) + " bytes");
  if (request["calls"].size() > kMaxCalls) throw Unsupported("it has over " + std::to_string(kMaxCalls) + " calls");

  for (const auto &call : request["calls"]) {
    const auto number = [&](const char *name) { return call[name].asUInt(); };
    if (number("comm") >= communicators_) throw std::runtime_error("there is no such communicator");
    calls_.push_back({call["op"].asString(), number("comm"), number("count"), number("root"), number("peer"),
                      number("tag"), number("stream_id"),
                      call["function"] == "max" ? ACCL::reduceFunction::MAX : ACCL::reduceFunction::SUM,
                      call["compressed"].asBool() ? dataType::float16 : dataType::none, allocate(call["input"]),
                      allocate(call["operand"]), allocate(call["output"])});
  }
  return Json::objectValue;
}

Json::Value Rank::run(const Json::Value &request) {
  const unsigned repeat = request["repeat"].asUInt();
  if (repeat > kMaxRepeat) throw std::runtime_error("`repeat` is over " + std::to_string(kMaxRepeat));
  Json::Value reply;
  reply["nanoseconds"] = Json::arrayValue;
  for (unsigned round = 0; round < repeat; round++) {
    for (const auto &call : calls_) {
      const auto start = std::chrono::steady_clock::now();
      ACCL::ACCLRequest *done = call.input.buffer && call.output.buffer ? make(call) : make_streamed(call);
      const std::chrono::nanoseconds took = std::chrono::steady_clock::now() - start;
      reply["nanoseconds"].append(static_cast<Json::UInt64>(took.count()));
      // A collective of no elements gives no request.
      if (done != nullptr) accl_->free_request(done);
    }
  }
  return reply;
}

Json::Value Rank::read() {
  Json::Value reply;
  reply["outputs"] = Json::arrayValue;
  for (const auto &call : calls_) {
    const Operand &output = call.output;
    if (output.bytes > 0 && output.synced) output.buffer->sync_from_device();
    const void *bytes = output.bytes > 0 ? output.buffer->byte_array() : nullptr;
    reply["outputs"].append(to_hex(static_cast<const unsigned char *>(bytes), output.bytes));
  }
  return reply;
}

void Rank::Release::operator()(ACCL::BaseBuffer *buffer) const {
  buffer->free_buffer();
  delete buffer;
}

Rank::Operand Rank::allocate(const Json::Value &description) {
  const dataType type = type_named(description["dtype"].asString());
  if (description["memory"] == "stream") return {nullptr, type, 0, false};
  const bool host = description["memory"] == "host";
  // Syncing a Coyote buffer is what moves it to the card.
  Operand operand = {nullptr, type, description["bytes"].asUInt(), !(host && coyote_)};
  // The driver wants a buffer even where this rank has no use for one.
  const size_t length = std::max<size_t>(operand.bytes, 64);
  try {
    auto buffer = host ? accl_->create_buffer_host<int8_t>(length, type) : accl_->create_buffer<int8_t>(length, type);
    operand.buffer.reset(buffer.release());
  } catch (const std::exception &error) {
    throw Unsupported("it has no room in " + description["memory"].asString() + " memory: " + error.what());
  }
  auto *bytes = static_cast<unsigned char *>(operand.buffer->byte_array());
  std::memset(bytes, kFiller, length);
  from_hex(description["data"].asString(), bytes, operand.bytes);
  if (operand.synced) operand.buffer->sync_to_device();
  return operand;
}

ACCL::ACCLRequest *Rank::make(const Call &c) {
  ACCL::ACCL &a = *accl_;
  ACCL::BaseBuffer &in = *c.input.buffer, &out = *c.output.buffer;
  constexpr bool d = kOnDevice;
  if (c.op == "send") return a.send(in, c.count, c.peer, c.tag, c.comm, d, c.wire);
  if (c.op == "recv") return a.recv(out, c.count, c.peer, c.tag, c.comm, d, c.wire);
  if (c.op == "stream_put") return a.stream_put(in, c.count, c.peer, c.stream_id, c.comm, d, c.wire);
  if (c.op == "bcast") return a.bcast(c.input.bytes > 0 ? in : out, c.count, c.root, c.comm, d, d, c.wire);
  if (c.op == "scatter") return a.scatter(in, out, c.count, c.root, c.comm, d, d, c.wire);
  if (c.op == "gather") return a.gather(in, out, c.count, c.root, c.comm, d, d, c.wire);
  if (c.op == "allgather") return a.allgather(in, out, c.count, c.comm, d, d, c.wire);
  if (c.op == "reduce") return a.reduce(in, out, c.count, c.root, c.function, c.comm, d, d, c.wire);
  if (c.op == "allreduce") return a.allreduce(in, out, c.count, c.function, c.comm, d, d, c.wire);
  if (c.op == "reduce_scatter") return a.reduce_scatter(in, out, c.count, c.function, c.comm, d, d, c.wire);
  if (c.op == "alltoall") return a.alltoall(in, out, c.count, c.comm, d, d, c.wire);
  if (c.op == "barrier") return a.barrier(c.comm);
  if (c.op == "copy") return a.copy(in, out, c.count, d, d);
  if (c.op == "combine" && c.operand.buffer) return a.combine(c.count, c.function, in, *c.operand.buffer, out, d, d, d);
  if (c.op == "nop") return a.nop();
  throw std::runtime_error("the driver has no call " + c.op);
}

ACCL::ACCLRequest *Rank::make_streamed(const Call &c) {
  ACCL::ACCL &a = *accl_;
  ACCL::BaseBuffer *in = c.input.buffer.get(), *out = c.output.buffer.get();
  const dataType from = c.input.type, to = c.output.type;
  constexpr bool d = kOnDevice;
  if (c.op == "send" && !in) return a.send(from, c.count, c.peer, c.tag, c.comm, c.wire);
  if (c.op == "recv" && !out) return a.recv(to, c.count, c.peer, c.tag, c.comm, c.wire);
  if (c.op == "stream_put" && !in) return a.stream_put(from, c.count, c.peer, c.stream_id, c.comm, c.wire);
  if (c.op == "copy" && in) return a.copy_to_stream(*in, c.count, d);
  if (c.op == "copy" && out) return a.copy_from_stream(*out, c.count, d);
  if (c.op == "copy") return a.copy_from_to_stream(to, c.count);
  if (c.op == "reduce" && in) return a.reduce(*in, to, c.count, c.root, c.function, c.comm, d, c.wire);
  if (c.op == "reduce" && out) return a.reduce(from, *out, c.count, c.root, c.function, c.comm, d, c.wire);
  if (c.op == "reduce") return a.reduce(from, to, c.count, c.root, c.function, c.comm, c.wire);
  throw std::runtime_error("the driver has no " + c.op + " with this stream");
}
