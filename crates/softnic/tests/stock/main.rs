//! Other people's programs, unmodified, on the preloaded soft NIC.

mod discovery;
mod frames;
mod lab;
mod perftest;
mod pingpong;
mod ucx;
