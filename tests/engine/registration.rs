//! Re-registration, relaxed ordering, on-demand paging and dma-bufs.

#![allow(unsafe_code)]

use crate::support::*;

on_both_paths!(
    reregistering_changes_the_rights_and_keeps_the_bytes,
    a_region_in_use_cannot_be_reregistered,
    a_dropped_region_is_out_of_reach,
    relaxed_memory_carries_traffic_and_says_so,
    on_demand_memory_is_neither_pinned_nor_touched,
);
on_any_path!(on_demand_pages_can_be_prefetched);

fn reregistering_changes_the_rights_and_keeps_the_bytes(lab: &Lab) -> Outcome {
    let (mut a, _b) = lab.pair();
    let mut readable = Region::<RemoteRead>::new(&lab.device, 8)?;
    readable.copy_from_slice(b"contents");
    let writable = readable.reregister::<RemoteWrite>()?;
    a.write(b"CON", writable.remote().start(), 0)?;
    a.done();
    let readable = writable.reregister::<RemoteRead>()?;
    a.write_inline(b"no", readable.remote().start())?;
    assert_eq!(a.failed().status(), Status::RemoteAccess);
    assert_eq!(*readable, *b"CONtents");
    Ok(())
}

/// It would then lend as `&[u8]` what a posted receive may still write.
fn a_region_in_use_cannot_be_reregistered(lab: &Lab) -> Outcome {
    let ((mut a, mut b), region) = (lab.pair(), lab.region(8));
    b.receive(region.slice(0..8)?, 0)?;
    let ReregisterError { region, error, .. } = region.reregister::<RemoteRead>().unwrap_err();
    assert_says(&error, &["slice or window", "under way"]);
    a.send_inline(b"late")?;
    b.done();
    assert_eq!(bytes_at(&region, 0, 4), b"late");
    Ok(())
}

fn a_dropped_region_is_out_of_reach(lab: &Lab) -> Outcome {
    let (mut a, _b) = lab.pair();
    let gone = lab.region(8).remote().start();
    a.write_word(1, gone)?;
    assert_eq!(a.failed().status(), Status::RemoteAccess);
    Ok(())
}

fn relaxed_memory_carries_traffic_and_says_so(lab: &Lab) -> Outcome {
    let ((mut a, _b), relaxed) = (lab.pair(), MemoryOptions::new().relaxed_ordering(true));
    let pool = BufferPool::with_options(&lab.device, 1, 8, relaxed)?;
    let region = Region::<RemoteWrite>::with_options(&lab.device, 8, relaxed)?;
    let told = RemoteRegion::from_bytes(&region.remote().to_bytes())?.start();
    assert!(told.offset(4).has_relaxed_ordering());
    assert!(!lab.region(8).remote().start().has_relaxed_ordering());
    a.write_inline(b"relaxed!", told)?;
    a.read(pool.take_len(8)?, told, 0)?;
    assert_eq!(*a.done().into_buffer().unwrap(), *b"relaxed!");
    Ok(())
}

/// A gibibyte is far more than an ordinary user may pin.
fn on_demand_memory_is_neither_pinned_nor_touched(lab: &Lab) -> Outcome {
    const LEN: usize = 1 << 30;
    let ((mut a, mut b), lazy) = (lab.pair(), MemoryOptions::new().on_demand(true));
    let region = Region::<RemoteWrite>::with_options(&lab.device, LEN, lazy)?;
    let pool = BufferPool::with_options(&lab.device, 2, LEN / 2, lazy)?;
    b.receive(pool.take()?, 0)?;
    a.write_inline(b"far end", region.remote().at(LEN - 7, 7).unwrap())?;
    a.send(pool.copy_of(b"paged")?, 0)?;
    assert_eq!(*b.message(), *b"paged");
    assert_eq!(bytes_at(&region, LEN - 7, 7), b"far end");
    Ok(())
}

fn on_demand_pages_can_be_prefetched(lab: &Lab) -> Outcome {
    let mut memory = vec![0u8; 8192];
    let start = memory.as_mut_ptr();
    // SAFETY: the memory outlives both registrations, and no peer can reach it.
    let register = |access| unsafe { Registration::new(&lab.device, start, 8192, access) };
    let lazy = register(Access::LOCAL_WRITE | Access::ON_DEMAND)?;
    lazy.prefetch(0, 8192)?;
    assert_error(
        lazy.prefetch(1, 8192),
        ErrorKind::InvalidInput,
        &["offset 1"],
    );
    let pinned = register(Access::LOCAL_WRITE)?;
    assert_says(
        &pinned.prefetch(0, 8).unwrap_err(),
        &["needs an on-demand registration"],
    );
    Ok(())
}

mod soft {
    use std::os::unix::fs::FileExt;

    use super::*;

    on_both_paths!(a_dma_buf_is_addressed_by_its_offsets on stepped());

    /// The soft NIC takes any file that can be mapped for a dma-buf.
    fn a_dma_buf_is_addressed_by_its_offsets(lab: &Lab) -> Outcome {
        let (file, access) = (
            tempfile::tempfile()?,
            Access::LOCAL_WRITE | Access::REMOTE_WRITE,
        );
        file.set_len(8192)?;
        // SAFETY: the test never maps the file.
        let register =
            |offset, len| unsafe { Registration::dma_buf(&lab.device, &file, offset, len, access) };
        assert_says(
            &register(4096, 4097).unwrap_err(),
            &["dma-buf that covers the range"],
        );
        let (registration, (mut a, mut b)) = (register(4100, 100)?, lab.pair());
        // SAFETY: the registration outlives the queue pair.
        unsafe { b.receive_raw(registration.sge(0, 4).unwrap(), 0) }?;
        a.write_inline(b"written", registration.remote().start().offset(4))?;
        a.send_inline(b"sent")?;
        b.done();
        let mut seen = [0; 13];
        file.read_exact_at(&mut seen, 4099)?;
        assert_eq!(seen, *b"\0sentwritten\0");
        Ok(())
    }
}
