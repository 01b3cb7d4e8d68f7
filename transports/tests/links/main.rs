//! The socket transports over loopback: among CPU ranks, and against mock FPGAs.

mod cpu_ranks;
mod emulator;
mod quic;
mod rig;
mod roce_fpga;
mod tcp_fpga;
mod tcp_start;
mod traces;
mod udp_cpu;
mod udp_fpga;
