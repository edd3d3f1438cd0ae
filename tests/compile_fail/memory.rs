//! Memory that a peer may write is never lent as bytes, and the device writes nothing that is lent.

use mlx5_direct::{Frozen, Region, RemoteRead, RemoteWrite, Sink, Windowed};

fn a_writable_region_is_not_bytes(region: &Region<RemoteWrite>) -> &[u8] {
    region
}

fn a_windowed_region_is_not_bytes(region: &Region<Windowed>) -> &[u8] {
    region
}

// A slice could be received into, while the region derefs to bytes.
fn a_readable_region_has_no_slices(region: &Region<RemoteRead>) {
    region.slice(0..8);
}

/// Stands between a type and the error, which would otherwise list every sink.
trait DeviceMayWrite {}

#[diagnostic::do_not_recommend]
impl<P: Sink> DeviceMayWrite for P {}

fn sink<P: DeviceMayWrite>() {}

fn main() {
    sink::<mlx5_direct::Buffer>();
    sink::<Frozen>();
    sink::<&[u8]>();
    sink::<&mut [u8]>();
}
