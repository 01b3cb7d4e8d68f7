-- A Wireshark dissector for ACCL over TCP, UDP and RoCE v2, with FPGAs and between CPU ranks.
-- Rule numbers such as H1 refer to accl-peer's spec/. docs/decode.md says how to install it.

local accl = Proto("accl", "ACCL")

local WORD, PREFIX, BTH, RETH, ICRC = 64, 16, 12, 16, 4
local MAX_PACKET, MAX_RANKS, ROCE_PORT = 4096, 16384, 4791
local EAGER, WRITE, OFFER, DONE, HELLO = 0, 1, 2, 3, 0x80
local DATA, REPLY, ANY_TAG = 0xa0, 17, 0xffffffff
local GREETING = "accl-peer link 1"

local KINDS = { [0] = "eager", "write", "offer", "done", [0x80] = "hello", [0x81] = "notice" }
local OPS = {
    [3] = "send", [5] = "bcast", [6] = "scatter", [7] = "gather", [8] = "reduce", [9] = "allgather",
    [10] = "allreduce", [11] = "reduce_scatter", [12] = "barrier", [13] = "alltoall", [15] = "scan",
    [16] = "exscan", [17] = "scatterv", [18] = "gatherv", [19] = "allgatherv", [20] = "reduce_scatterv",
    [21] = "alltoallv",
}
local TYPES = { [0] = "none", "i8", "f16", "f32", "f64", "i32", "i64", "u8", "u32", "u64", "bf16" }
local FUNCTIONS = { [0] = "sum, or none", "max", "min", "product", "the caller's own", "ordered" }
local PURPOSES = {
    [0xa0] = "data", [0xa1] = "hello", [0xa2] = "welcome", [0xa3] = "probe", [0xa4] = "status", [0xa5] = "goodbye",
    [0xa6] = "query", [0xa7] = "receipt",
}
-- By opcode: whether a packet is of a WRITE, is its operation's first, and is its last (Q3).
local REQUESTS = {
    [0] = { false, true, false }, [1] = { false, false, false }, [2] = { false, false, true },
    [4] = { false, true, true }, [6] = { true, true, false }, [7] = { true, false, false },
    [8] = { true, false, true }, [10] = { true, true, true },
}

local f = {
    kind = ProtoField.uint8("accl.type", "Type", base.DEC, KINDS),
    count = ProtoField.uint32("accl.count", "Count"),
    tag = ProtoField.uint32("accl.tag", "Tag"),
    src = ProtoField.uint32("accl.src", "Source rank"),
    seqn = ProtoField.uint32("accl.seqn", "Sequence number"),
    stream = ProtoField.uint32("accl.stream", "Stream id"),
    session = ProtoField.uint16("accl.session", "Session"),
    host = ProtoField.bool("accl.host", "In host memory"),
    address = ProtoField.uint64("accl.address", "Address", base.HEX),
    context = ProtoField.uint64("accl.call.context", "Communicator and channel", base.HEX),
    elements = ProtoField.uint64("accl.call.count", "Elements in the call"),
    serial = ProtoField.uint32("accl.call.serial", "Earlier calls"),
    root = ProtoField.uint32("accl.call.root", "Root"),
    op = ProtoField.uint8("accl.call.op", "Call", base.DEC, OPS),
    dtype = ProtoField.uint8("accl.call.dtype", "Element type", base.DEC, TYPES, 0x7f),
    wire = ProtoField.uint8("accl.call.wire_dtype", "Type on the wire", base.DEC, TYPES),
    reduction = ProtoField.uint8("accl.call.function", "Function", base.DEC, FUNCTIONS),
    data = ProtoField.bytes("accl.data", "Payload"),
    padding = ProtoField.uint32("accl.padding", "Bytes of padding"),
    text = ProtoField.string("accl.text", "Text"),
    size = ProtoField.uint32("accl.greeting.size", "Ranks in the cluster"),
    from = ProtoField.uint32("accl.greeting.from", "From rank"),
    to = ProtoField.uint32("accl.greeting.to", "To rank"),
    purpose = ProtoField.uint8("accl.datagram.purpose", "Purpose", base.HEX, PURPOSES),
    number = ProtoField.uint32("accl.datagram.number", "Number"),
    credit = ProtoField.uint64("accl.datagram.credit", "Credit"),
}
accl.fields = f

-- Whether the word at `at` is a header that a rank would send (H1), or a greeting (T7).
local function is_header(tvb, at)
    if tvb:len() - at < WORD then return false end
    if tvb:raw(at, #GREETING) == GREETING then return true end
    local kind, stream, count = tvb(at + 22, 1):uint(), tvb(at + 16, 4):le_uint(), tvb(at, 4):le_uint()
    if not KINDS[kind] or (stream > 0 and stream < 9) or stream > 255 then return false end
    if tvb(at + 8, 4):le_uint() >= MAX_RANKS or tvb(at + 20, 2):le_uint() >= MAX_RANKS then return false end
    -- A notice may have a whole stamp, or only a context (X8).
    local unstamped = kind > HELLO and 24 or 32
    if tvb:raw(at + WORD - unstamped, unstamped) == string.rep("\0", unstamped) then
        return kind == OFFER or kind == DONE
            or (kind ~= WRITE and (count > 0 or kind >= HELLO) and count <= 16 * 1024 * 1024)
    end
    local channel = tvb(at + 32, 1):uint() % 8
    return channel >= 4 and channel < 7 and OPS[tvb(at + 56, 1):uint()] ~= nil and tvb(at + 60, 4):uint() == 0
end

local function payload_len(tvb, at)
    local kind = tvb(at + 22, 1):uint()
    if kind == OFFER or kind == DONE or tvb:raw(at, #GREETING) == GREETING then return 0 end
    return tvb(at, 4):le_uint()
end

-- Starts the tree of one item, and adds its summary to the packet list.
local function item(range, pinfo, tree, summary)
    if tostring(pinfo.cols.protocol) == "ACCL" then
        pinfo.cols.info:append("; " .. summary)
    else
        pinfo.cols.protocol, pinfo.cols.info = "ACCL", summary
    end
    pinfo.cols.info:fence()
    return tree:add(accl, range, "ACCL " .. summary)
end

-- Shows the header at `at` (H1, X1), and the bytes of `payload` if any are at hand.
local function show_message(tvb, at, payload, pinfo, tree)
    local function le(offset, len) return tvb(at + offset, len) end
    if tvb:raw(at, #GREETING) == GREETING then
        local node = item(le(0, WORD), pinfo, tree, "greeting from rank " .. le(20, 4):le_uint())
        node:add_le(f.size, le(16, 4))
        node:add_le(f.from, le(20, 4))
        node:add_le(f.to, le(24, 4))
        return
    end
    local kind, tag, stream, op = le(22, 1):uint(), le(4, 4):le_uint(), le(16, 4):le_uint(), OPS[le(56, 1):uint()]
    local summary = KINDS[kind] .. " " .. le(0, 4):le_uint() .. (kind == OFFER and " elements" or " bytes")
    if kind < HELLO then
        summary = summary .. ", src " .. le(8, 4):le_uint() .. ", seqn " .. le(12, 4):le_uint()
            .. ", tag " .. (tag == ANY_TAG and "any" or tag) .. (op and " [" .. op .. "]" or "")
    end
    local node = item(le(0, WORD), pinfo, tree, summary)
    node:add(f.kind, le(22, 1))
    node:add_le(f.count, le(0, 4))
    if kind < HELLO then
        node:add_le(f.tag, le(4, 4)):append_text(tag == ANY_TAG and " (any)" or "")
        node:add_le(f.src, le(8, 4))
        node:add_le(f.seqn, le(12, 4))
        node:add_le(f.session, le(20, 2))
        if stream > 0 then node:add(f.stream, le(16, 4), stream - 9) end
        if kind ~= EAGER then
            node:add(f.host, le(23, 1))
            node:add_le(f.address, le(24, 8))
        end
    end
    if op and kind < HELLO then
        node:add(f.op, le(56, 1))
        node:add_le(f.elements, le(40, 8))
        node:add(f.dtype, le(57, 1))
        node:add(f.wire, le(58, 1))
        node:add(f.reduction, le(59, 1))
        node:add_le(f.root, le(52, 4))
        node:add_le(f.serial, le(48, 4))
        node:add_le(f.context, le(32, 8))
    end
    if payload then node:add(kind >= HELLO and payload(0, 1):string() == "{" and f.text or f.data, payload) end
end

local function flow_key(pinfo)
    return table.concat({ tostring(pinfo.src), pinfo.src_port, tostring(pinfo.dst), pinfo.dst_port }, " ")
end

-- The zeros at `at` that pad a message to an FPGA (P2). Wireshark may hand them over without that message,
-- so their number comes from the segment, which then ends on a word.
local function padding_len(tvb, at)
    local left = tvb:reported_len() - at
    local len = left % WORD
    local seen = math.min(len, tvb:len() - at)
    local is_zero = len > 0 and tvb:raw(at, seen) == string.rep("\0", seen)
    return is_zero and (len == left or is_header(tvb, at + len)) and len or 0
end

-- The TCP flows that have shown a greeting or a stamp. They have no padding.
local between_cpus = {}

-- TCP (T6, T8). Wireshark puts each message together.
local function dissect_tcp(tvb, pinfo, tree)
    local at, key = 0, flow_key(pinfo)
    while at < tvb:len() do
        local padding = between_cpus[key] and 0 or padding_len(tvb, at)
        if padding > 0 then
            local range = tvb(at, math.min(padding, tvb:len() - at))
            tree:add(accl, range, "ACCL padding"):add(f.padding, range, padding)
            at = at + padding
            if at >= tvb:len() then break end
        end
        local here, whole = tvb:len() - at, tvb:len() == tvb:reported_len() and pinfo.can_desegment > 0
        if here >= WORD and not is_header(tvb, at) then break end
        if here >= WORD and (tvb(at + 32, 1):uint() ~= 0 or tvb:raw(at, #GREETING) == GREETING) then
            between_cpus[key] = true
        end
        local len = WORD + (here >= WORD and payload_len(tvb, at) or 0)
        if here < len and whole and len < 2 ^ 28 then
            pinfo.desegment_offset = at
            pinfo.desegment_len = here < WORD and DESEGMENT_ONE_MORE_SEGMENT or len - here
            break
        elseif here >= WORD then
            local shown = math.min(here, len) - WORD
            show_message(tvb, at, shown > 0 and tvb(at + WORD, shown) or nil, pinfo, tree)
        end
        at = at + len
    end
    return tvb:len()
end

-- Datagrams. A flow's state is what is `left` of a payload, the bytes of a header that was cut (`head`),
-- the number that is `due`, and the `write` under way. Wireshark may come back to a frame at any time,
-- so each frame's first state is kept.
local flows, frames = {}, {}
function accl.init() flows, frames, between_cpus = {}, {}, {} end

local function flow_state(key, pinfo)
    local state = {}
    if not pinfo.visited then frames[pinfo.number], flows[key] = flows[key], state end
    for name, value in pairs(frames[pinfo.number] or { left = 0, head = "" }) do state[name] = value end
    return state
end

-- Takes the next bytes of a flow of messages: `len` on the wire, of which `tvb` has those from `at` on.
local function feed(state, tvb, at, len, padded, pinfo, tree)
    local stop = at + len
    local function seen(start, wanted)
        wanted = math.min(wanted, stop - start, tvb:len() - start)
        return wanted > 0 and tvb(start, wanted) or nil
    end
    if state.left > 0 and seen(at, state.left) then
        item(seen(at, state.left), pinfo, tree, "payload, continued"):add(f.data, seen(at, state.left))
    end
    while true do
        local skipped = math.min(state.left, stop - at)
        state.left, at = state.left - skipped, at + skipped
        local part = seen(at, WORD - #state.head)
        if not part then return end
        local source, start = tvb, at
        if part:len() < WORD then
            state.head = state.head .. tvb:raw(at, part:len())
            if #state.head < WORD then
                if at + part:len() < stop then state.head = "" end
                return
            end
            source, start, state.head = ByteArray.new(state.head, true):tvb("ACCL header"), 0, ""
        end
        if not is_header(source, start) then return end
        at, state.left = at + part:len(), payload_len(source, start)
        show_message(source, start, seen(at, state.left), pinfo, tree)
        if padded then state.left = state.left + (-state.left) % WORD end
    end
end

local function is_prefix(tvb, at)
    return tvb:len() - at >= PREFIX and PURPOSES[tvb(at, 1):uint()] ~= nil and tvb(at + 1, 3):uint() == 0
        and tvb(at + 15, 1):uint() == 0
end

-- Offload may have joined packets. The next starts `before` bytes ahead of `mark`, at a place that `fits`.
local function packet_len(tvb, at, mark, before, fits)
    local bytes, found = tvb:raw(at, math.min(tvb:len() - at, MAX_PACKET + WORD)), PREFIX
    repeat
        found = bytes:find(mark, found + 1, true)
    until not found or fits(at + found - 1 - before)
    return found and found - 1 - before or tvb:reported_len() - at
end

-- UDP between CPU ranks (D8).
local function dissect_prefixed(state, tvb, pinfo, tree)
    local at = 0
    while is_prefix(tvb, at) do
        local purpose, number, credit = tvb(at, 1):uint(), tvb(at + 4, 4):le_uint(), tvb(at + 8, 8):le_uint64()
        local node = item(tvb(at, PREFIX), pinfo, tree, PURPOSES[purpose] .. " datagram " .. number)
        node:add(f.purpose, tvb(at, 1))
        node:add_le(f.number, tvb(at + 4, 4))
        node:add_le(f.credit, tvb(at + 8, 8))
        local len = PREFIX
        if purpose == DATA then
            len = packet_len(tvb, at, "\0\0\0" .. Struct.pack("<I4", (number + 1) % 2 ^ 32), 1, function(start)
                return is_prefix(tvb, start) and (tvb(start + 8, 8):le_uint64() - credit):tonumber() < 2 ^ 24
            end)
            if number ~= state.due then state.left, state.head = 0, "" end
            state.due = (number + 1) % 2 ^ 32
            feed(state, tvb, at + PREFIX, len - PREFIX, false, pinfo, tree)
        elseif is_header(tvb, at + PREFIX) then
            show_message(tvb, at + PREFIX, nil, pinfo, tree)
            len = PREFIX + WORD
        end
        at = at + len
    end
end

-- One RoCE packet that has its turn (Q1, Q3). A WRITE is shown at its last packet, which tells its length (Q8).
local function dissect_request(state, tvb, at, len, pinfo, tree)
    local request = REQUESTS[tvb(at, 1):uint()]
    local is_write, first, last = request[1], request[2], request[3]
    local headers = BTH + (is_write and first and RETH or 0)
    len = len - headers - ICRC - tvb(at + 1, 1):bitfield(2, 2)
    if not is_write then
        -- An FPGA's SEND is one message, and may be padded (Q2).
        if first and is_header(tvb, at + BTH) and state.left < WORD and tvb(at + BTH + 22, 1):uint() < HELLO
            and tvb(at + BTH + 32, 1):uint() == 0 then
            state.left, state.head = 0, ""
        end
        return feed(state, tvb, at + BTH, len, false, pinfo, tree)
    elseif first and tvb:len() >= at + headers then
        state.write, state.written = tvb(at + BTH, 8):uint64(), 0
    end
    if not state.write then return end
    state.written = state.written + len
    if last then
        local node = item(tvb(at, BTH), pinfo, tree, "write " .. state.written .. " bytes")
        node:add(f.kind, WRITE):set_generated()
        node:add(f.count, state.written):set_generated()
        node:add(f.host, state.write:rshift(52):tonumber() % 2 == 1):set_generated()
        node:add(f.address, state.write:lshift(16):rshift(16)):set_generated()
        state.write = nil
    end
end

local infiniband = DissectorTable.get("udp.port"):get_dissector(ROCE_PORT)

local function is_roce(tvb, at)
    return tvb:len() - at >= BTH and tvb(at, 1):uint() < 32 and tvb:raw(at + 2, 3) == "\255\255\0"
end

local function dissect_roce(tvb, pinfo, tree)
    local state = is_roce(tvb, 0) and flow_state(flow_key(pinfo) .. " " .. tvb(5, 3):uint(), pinfo)
    -- Wireshark's own dissector shows the first packet's headers, and traffic that is not ours.
    if infiniband then pcall(function() infiniband:call(tvb, pinfo, tree) end) end
    local at = 0
    while is_roce(tvb, at) do
        local opcode, psn = tvb(at, 1):uint(), tvb(at + 9, 3):uint()
        local len = packet_len(tvb, at, tvb:raw(at + 2, 6), 2, function(start)
            return start % 4 == 0 and is_roce(tvb, start)
                and (opcode == REPLY or tvb(start, 1):uint() == REPLY or tvb(start + 9, 3):uint() == (psn + 1) % 2 ^ 24)
        end)
        -- A receiver takes only the packet that it expects, and the rest come again (Q5). If they do not,
        -- the capture has lost one, or this is a new connection.
        local ahead = ((psn - (state.due or psn) + 2 ^ 23) % 2 ^ 24) - 2 ^ 23
        if REQUESTS[opcode] and (ahead == 0 or ahead > 128 or ahead < -16384) then
            if ahead ~= 0 then state.left, state.head, state.write = 0, "", nil end
            state.due = (psn + 1) % 2 ^ 24
            dissect_request(state, tvb, at, len, pinfo, tree)
        end
        at = at + len
    end
    return tvb:len()
end

local function dissect_udp(tvb, pinfo, tree)
    local key = flow_key(pinfo)
    -- Among CPU ranks, RoCE goes to each rank's own port (Q13).
    if pinfo.dst_port == ROCE_PORT or (is_roce(tvb, 0) and not is_header(tvb, 0) and not flows[key]) then
        return dissect_roce(tvb, pinfo, tree)
    elseif not (flows[key] or is_header(tvb, 0) or is_prefix(tvb, 0)) then
        return 0
    end
    local state = flow_state(key, pinfo)
    if state.prefixed == nil then state.prefixed = not is_header(tvb, 0) end
    if state.prefixed then
        dissect_prefixed(state, tvb, pinfo, tree)
    else
        feed(state, tvb, 0, tvb:reported_len(), true, pinfo, tree)
    end
    return tvb:len()
end

-- Upstream's ranks listen from port 5500 up, where Wireshark expects VNC. Those ports are shared with it.
local TCP, former = 2, {}
for port = 5500, 5599 do former[port] = DissectorTable.get("tcp.port"):get_dissector(port) end

function accl.dissector(tvb, pinfo, tree)
    if pinfo.port_type ~= TCP then return dissect_udp(tvb, pinfo, tree) end
    local key, other = flow_key(pinfo) .. " tcp", former[pinfo.match_uint]
    flows[key] = flows[key] or is_header(tvb, 0)
    if flows[key] or not other then return dissect_tcp(tvb, pinfo, tree) end
    return other:call(tvb, pinfo, tree)
end

accl:register_heuristic("tcp", function(tvb, pinfo, tree)
    if not is_header(tvb, 0) then return false end
    pinfo.conversation = accl
    return dissect_tcp(tvb, pinfo, tree) > 0
end)
accl:register_heuristic("udp", function(tvb, pinfo, tree) return dissect_udp(tvb, pinfo, tree) > 0 end)
DissectorTable.get("udp.port"):add(ROCE_PORT, accl)
DissectorTable.get("udp.port"):add_for_decode_as(accl)
for port in pairs(former) do DissectorTable.get("tcp.port"):add(port, accl) end
DissectorTable.get("tcp.port"):add_for_decode_as(accl)
