//! Registered memory that the library owns: buffer pools, regions, device memory and windows.

mod buffer;
mod device_memory;
mod held;
mod list;
mod mapping;
mod pool;
mod region;
mod slice;
mod slot;
mod window;

pub use buffer::{Buffer, BufferError, Frozen};
pub use device_memory::DeviceMemory;
pub use held::{Held, Holdable, RawHeld};
pub use list::BufferList;
pub use mapping::{Mapping, MemoryOptions};
pub use pool::BufferPool;
pub use region::{
    Exposure, PeerWritable, Region, RemoteRead, RemoteWrite, ReregisterError, Windowed,
};
pub use slice::Slice;
pub use window::Window;
