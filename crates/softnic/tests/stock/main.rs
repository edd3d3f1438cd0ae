//! Other people's programs, unmodified, on the preloaded soft NIC.

mod discovery;
mod lab;
mod perftest;
mod pingpong;
mod ucx;
