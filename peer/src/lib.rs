//! A software peer for ACCL: CPU ranks in FPGA communicators.

pub mod cluster;
