//! Receiving frames.

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::time::Duration;

use mlx5_direct::packet::{Flow, Receiver, ReceiverBuilder, Subscription};

use super::m5d_interface;
use super::rule::m5d_rule;
use super::udp::socket_address;
use crate::boundary::{
    Failure, Growable, Result, array, call, count, create, handle, read_options, release,
    write_info,
};
use crate::device::saturated;
use crate::qp::{given, with};
use crate::worker::m5d_worker;

/// A queue of the frames that its flows bring, in their order of arrival. It owns its buffers, lends
/// each frame without a copy, and reposts them itself. It needs CAP_NET_RAW.
pub struct m5d_receiver {
    _subscriptions: Vec<Subscription>,
    receiver: Receiver,
}

/// An attached rule or a subscription.
pub enum m5d_flow {
    Rule { _flow: Flow },
    Subscription { _subscription: Subscription },
}

/// The options of a receiver. It grows.
#[repr(C)]
pub struct m5d_receiver_options {
    /// Set it to the struct's sizeof.
    pub size: u32,
    /// How many frames can wait, rounded up to a power of two; by default what fits in 4 MiB, up to 2,048.
    pub depth: u32,
    /// The longest frame in bytes; by default the MTU, with a header and two VLAN tags.
    pub max_frame: u32,
    /// Unless it is 0, each frame has a timestamp from the device's clock.
    pub timestamps: u32,
    /// Addresses as for m5d_receiver_subscribe. They all begin at the same frame, and end with the receiver.
    pub subscriptions: *const *const c_char,
    /// How many of those there are.
    pub subscription_count: usize,
}

/// What a receiver holds and has lost. It grows.
#[repr(C)]
pub struct m5d_receiver_info {
    /// Set it to the struct's sizeof.
    pub size: u32,
    /// How many frames can wait.
    pub depth: u32,
    /// Frames that polls have passed over for being longer than max_frame.
    pub oversized: u64,
    /// Frames that the port has dropped for want of a buffer since the receiver was made, those of its
    /// other verbs queues included; -1 if the device does not count them.
    pub dropped: i64,
}

// SAFETY: both are `repr(C)` integers and pointers without gaps, the size first.
unsafe impl Growable for m5d_receiver_options {}
// SAFETY: as above.
unsafe impl Growable for m5d_receiver_info {}

/// The bits of a frame's `flags`. Later versions may set others.
#[repr(C)]
pub enum m5d_frame_flag {
    /// The device found both its IP and its UDP or TCP checksum right.
    M5D_CHECKSUMS_VALID = 1,
}

/// A frame as it came off the wire, without its CRC. Its size never changes.
#[repr(C)]
pub struct m5d_frame {
    /// From the destination's MAC address on, with any VLAN tag. It lasts until the receiver's next poll.
    pub data: *const u8,
    /// Its size in bytes.
    pub length: u32,
    /// Bits of m5d_frame_flag.
    pub flags: u32,
    /// When it arrived, if the receiver has timestamps, and otherwise 0.
    pub timestamp: u64,
    /// Zero. A later version that uses it will say so in `flags`.
    pub reserved: u64,
}

/// Makes a receiver on `interface`, whose device `worker` was made on. `options` may be NULL. It gets
/// no frame until it has a rule or a subscription.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_receiver_create(
    worker: Option<&m5d_worker>,
    interface: Option<&m5d_interface>,
    options: *const m5d_receiver_options,
    out: Option<&mut MaybeUninit<*mut m5d_receiver>>,
) -> c_int {
    // SAFETY: the header's contract.
    create(out, || unsafe {
        let mut builder = need!(interface).interface.receiver(&need!(worker).worker);
        let options = read_options(options, "options")?;
        builder = with(
            builder,
            "depth",
            given(options.depth),
            ReceiverBuilder::depth,
        )?;
        builder = with(
            builder,
            "max_frame",
            given(options.max_frame),
            ReceiverBuilder::max_frame,
        )?;
        let groups = array(
            options.subscriptions,
            options.subscription_count,
            "subscriptions",
        )?;
        let (receiver, subscriptions) =
            builder
                .timestamps(options.timestamps != 0)
                .build_with(|receiver| {
                    let subscribe = |&group: &*const c_char| {
                        Ok(receiver.subscribe(socket_address(group, "subscriptions")?)?)
                    };
                    groups
                        .iter()
                        .map(subscribe)
                        .collect::<Result<Vec<Subscription>>>()
                })?;
        handle(m5d_receiver {
            _subscriptions: subscriptions,
            receiver,
        })
    })
}

/// Gives up the handle, and with it the latest frame. Its flows steer on until they are released.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_receiver_release(receiver: Option<Box<m5d_receiver>>) -> c_int {
    release(receiver, "receiver")
}

/// Brings the UDP datagrams for `address`, such as "239.1.1.1:5000", here, tagged or not. For a
/// multicast group it also has the kernel join, so that the switch sends them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_receiver_subscribe(
    receiver: Option<&m5d_receiver>,
    address: *const c_char,
    out: Option<&mut MaybeUninit<*mut m5d_flow>>,
) -> c_int {
    create(out, || {
        // SAFETY: the header's contract.
        let subscription = need!(receiver)
            .receiver
            .subscribe(unsafe { socket_address(address, "address") }?)?;
        handle(m5d_flow::Subscription {
            _subscription: subscription,
        })
    })
}

/// Steers the frames that match `rule` here. They then no longer reach the kernel.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_receiver_attach(
    receiver: Option<&m5d_receiver>,
    rule: *const m5d_rule,
    out: Option<&mut MaybeUninit<*mut m5d_flow>>,
) -> c_int {
    create(out, || {
        let receiver = &need!(receiver).receiver;
        if rule.is_null() {
            return Err(Failure::Null("rule"));
        }
        // SAFETY: the header's contract.
        let rule = unsafe { read_options(rule, "rule") }?.checked()?;
        handle(m5d_flow::Rule {
            _flow: receiver.attach(&rule)?,
        })
    })
}

/// Detaches the rule, or ends the subscription.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_flow_release(flow: Option<Box<m5d_flow>>) -> c_int {
    release(flow, "flow")
}

/// Lends the next frame. Returns 1, or 0 if none has come, or a code. It never blocks.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_receiver_poll(
    receiver: Option<&mut m5d_receiver>,
    frame: Option<&mut MaybeUninit<m5d_frame>>,
) -> c_int {
    let (receiver, frame) = (need_quickly!(receiver), need_quickly!(frame));
    count(|| {
        let Some(next) = receiver.receiver.poll()? else {
            return Ok(0);
        };
        frame.write(m5d_frame {
            data: next.as_ptr(),
            length: next.len() as u32,
            flags: u32::from(next.checksums_valid()) * m5d_frame_flag::M5D_CHECKSUMS_VALID as u32,
            timestamp: next.timestamp().map_or(0, |stamp| stamp.cycles()),
            reserved: 0,
        });
        Ok(1)
    })
}

/// Sleeps until there is something to poll. Returns 1, or 0 once `timeout_ns` has passed, or a code.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_receiver_wait(receiver: Option<&m5d_receiver>, timeout_ns: u64) -> c_int {
    count(|| {
        Ok(need!(receiver)
            .receiver
            .wait(Duration::from_nanos(timeout_ns))?
            .into())
    })
}

/// As m5d_cq_arm.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_receiver_arm(receiver: Option<&m5d_receiver>) -> c_int {
    count(|| Ok(need!(receiver).receiver.arm()?.into()))
}

/// As m5d_cq_fd.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_receiver_fd(receiver: Option<&m5d_receiver>) -> c_int {
    count(|| Ok(need!(receiver).receiver.as_raw_fd()))
}

/// Fills `info`. It reads a file, so keep it off the hot path.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_receiver_query(
    receiver: Option<&m5d_receiver>,
    info: *mut m5d_receiver_info,
) -> c_int {
    let describe = || -> Result<m5d_receiver_info> {
        let receiver = &need!(receiver).receiver;
        Ok(m5d_receiver_info {
            size: 0,
            depth: saturated(receiver.depth()),
            oversized: receiver.oversized(),
            dropped: receiver.dropped().map_or(-1, |frames| frames as i64),
        })
    };
    // SAFETY: the header's contract.
    call(|| unsafe { write_info(info, describe) })
}
