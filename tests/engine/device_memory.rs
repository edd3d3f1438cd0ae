//! Memory on the device.

use crate::support::*;

on_any_path!(
    bytes_are_copied_in_whole_words,
    device_memory_runs_out_and_comes_back
);
on_both_paths!(
    a_staged_message_of_any_length_is_sent,
    small_payloads_land_in_device_memory,
    peers_reach_it_only_with_the_rights_given,
);

fn contents(memory: &DeviceMemory, offset: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len.next_multiple_of(4)];
    memory.read(offset, &mut bytes).unwrap();
    bytes[..len].to_vec()
}

fn bytes_are_copied_in_whole_words(lab: &Lab) -> Outcome {
    let (memory, data) = (DeviceMemory::new(&lab.device, 101)?, pattern(1, 104));
    assert_eq!(memory.len(), 104);
    memory.write(0, &data)?;
    memory.write(100, b"last")?;
    assert_eq!(contents(&memory, 4, 100), [&data[4..100], b"last"].concat());
    let invalid = ErrorKind::InvalidInput;
    assert_error(
        memory.write(2, b"word"),
        invalid,
        &["multiples of 4", "offset 2"],
    );
    assert_error(
        memory.read(0, &mut [0; 5]),
        invalid,
        &["multiples of 4", "not 5"],
    );
    assert_error(memory.write(104, b"word"), invalid, &["104 bytes"]);
    assert_error(DeviceMemory::new(&lab.device, 0), invalid, &["is 0"]);
    Ok(())
}

fn device_memory_runs_out_and_comes_back(lab: &Lab) -> Outcome {
    let total = lab.device.info().device_memory_bytes as usize;
    let allocate = |len| DeviceMemory::new(&lab.device, len);
    assert_error(
        allocate(usize::MAX),
        ErrorKind::Limit,
        &[&total.to_string()],
    );
    let most = allocate(total / 8 * 5)?;
    assert_error(
        allocate(total / 8 * 5),
        ErrorKind::Limit,
        &["all processes share"],
    );
    drop(most);
    allocate(total / 8 * 5)?;
    Ok(())
}

fn a_staged_message_of_any_length_is_sent(lab: &Lab) -> Outcome {
    let ((mut a, mut b), pool) = (lab.pair(), lab.pool(1, 128));
    let mut memory = DeviceMemory::new(&lab.device, 128)?;
    for len in (0..=9).chain([127, 128]) {
        let data = pattern(len as u64, len);
        b.receive(pool.take()?, 0)?;
        a.send(memory.stage(&data)?, 1)?;
        assert_eq!(memory.stage(b"too soon").unwrap_err(), BufferError::Busy);
        assert_eq!(*b.message(), *data);
        assert_eq!(a.done().id(), 1);
    }
    let too_long = BufferError::TooLong {
        len: 129,
        capacity: 128,
    };
    assert_eq!(memory.stage(&[0; 129]).unwrap_err(), too_long);
    Ok(())
}

/// Its addresses are offsets, so a payload that came inside the CQE could not be copied to them.
fn small_payloads_land_in_device_memory(lab: &Lab) -> Outcome {
    let ((mut a, mut b), source) = (lab.pair(), lab.region(65));
    let memory = DeviceMemory::new(&lab.device, 256)?;
    for len in [1, 32, 33, 64, 65] {
        let data = pattern(len as u64, len);
        source.write(0, &data)?;
        b.receive(memory.slice(0..128)?, 0)?;
        a.send(source.slice(0..len)?, 1)?;
        a.read(memory.slice(128..128 + len)?, source.remote().start(), 2)?;
        assert_eq!((a.ids(2), b.done().received_len()), (vec![1, 2], Some(len)));
        assert_eq!(
            [contents(&memory, 0, len), contents(&memory, 128, len)],
            [&data[..]; 2]
        );
    }
    Ok(())
}

fn peers_reach_it_only_with_the_rights_given(lab: &Lab) -> Outcome {
    let ((mut a, _b), pool) = (lab.pair(), lab.pool(1, 8));
    let open =
        DeviceMemory::with_access(&lab.device, 64, Access::REMOTE_WRITE | Access::REMOTE_READ)?;
    let closed = DeviceMemory::new(&lab.device, 64)?;
    let place = open.remote().at(56, 8).unwrap();
    a.write_inline(b"on board", place)?;
    a.read(pool.take_len(8)?, place, 0)?;
    assert_eq!(*a.done().into_buffer().unwrap(), *b"on board");
    assert_eq!(contents(&open, 56, 8), b"on board");
    a.write_inline(b"no", closed.remote().start())?;
    assert_eq!(a.failed().status(), Status::RemoteAccess);
    Ok(())
}
