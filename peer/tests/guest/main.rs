//! The library in a program's process: forks, signals, limits, and what closing promises.
#![allow(unsafe_code)]

mod delivery;
mod fork;
mod forking_hook;
mod limits;
#[allow(dead_code)]
#[path = "../library/ordinary_user.rs"]
mod ordinary_user;
mod process;
#[allow(dead_code, unused_imports, unused_macros)]
#[path = "../library/rig.rs"]
mod rig;
mod signals;
mod threads;
