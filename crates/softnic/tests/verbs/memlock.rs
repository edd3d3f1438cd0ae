//! Pinned memory against `RLIMIT_MEMLOCK`.

use rustix::{
    param::page_size,
    process::{Resource, Rlimit, getrlimit, setrlimit},
    thread::{CapabilitySet, capabilities},
};

use crate::rig::{
    process::{alone, give_up},
    *,
};

fn allow_pages(pages: usize) {
    let limit = Rlimit {
        current: Some((pages * page_size()) as u64),
        ..getrlimit(Resource::Memlock)
    };
    setrlimit(Resource::Memlock, limit).unwrap();
}

#[test]
fn every_page_touched_is_counted_each_time() {
    alone(
        "memlock::every_page_touched_is_counted_each_time",
        &[],
        || {
            let (host, page) = (Host::new(stepped()), page_size());
            let buffer = Buffer::new(8 * page);
            let register = |offset, length| host.pd.register(buffer, offset, length, 0);
            give_up(CapabilitySet::IPC_LOCK);
            allow_pages(4);
            let straddling = register(page - 1, 2).unwrap();
            register(0, 2 * page).unwrap();
            assert_eq!(register(0, 1).err(), Some(Errno::NOMEM));
            assert_eq!(host.cq(4, None).err(), Some(Errno::NOMEM));
            assert!(host.pd.region(8 * page, IBV_ACCESS_ON_DEMAND).is_ok());
            straddling.destroy().unwrap();
            assert!(register(0, 2 * page).is_ok());
            allow_pages(0);
            assert_eq!(register(0, 1).err(), Some(Errno::PERM));
        },
    );
}

#[test]
fn only_the_capability_lifts_the_limit() {
    alone("memlock::only_the_capability_lifts_the_limit", &[], || {
        let host = Host::new(stepped());
        allow_pages(1);
        let capable = (capabilities(None).unwrap().effective).contains(CapabilitySet::IPC_LOCK);
        assert_eq!(host.pd.region(2 * page_size(), 0).is_ok(), capable);
        give_up(CapabilitySet::IPC_LOCK);
        assert_eq!(host.pd.region(2 * page_size(), 0).err(), Some(Errno::NOMEM));
    });
}

#[test]
fn the_variable_turns_counting_off() {
    let off = [("MLX5_SOFTNIC_MEMLOCK", "off")];
    alone("memlock::the_variable_turns_counting_off", &off, || {
        let host = Host::new(stepped());
        give_up(CapabilitySet::IPC_LOCK);
        allow_pages(1);
        assert!(host.pd.region(2 * page_size(), 0).is_ok());
    });
}
