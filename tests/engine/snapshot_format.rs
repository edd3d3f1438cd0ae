//! The byte form of a snapshot.

#![allow(unsafe_code)]

use mlx5_direct::snapshot::{Objects, Snapshot};

use crate::support::*;

mod soft {
    use super::*;

    on_direct_path!(
        version_1_stays_as_it_is on stepped(),
        changed_bytes_are_refused on stepped(),
        it_is_refused_where_its_pointers_mean_nothing on stepped(),
    );
}

/// Stands for an address or a name, which differs from run to run.
const ANY: u64 = 0xa11;
const NONE: u64 = u64::MAX;

/// A queue pair that has sent itself one message, and has a receive and two requests under way.
fn sample(lab: &Lab, pool: Option<&BufferPool>) -> Outcome<(Vec<u8>, Objects)> {
    let mut end = lab.end_on(lab.cq(8), Worker::reliable, |qp| {
        qp.send_depth(4).receive_depth(4)
    });
    let itself = end.endpoint();
    end.connect(&itself)?;
    end.receive((), 0x10)?;
    match pool {
        Some(pool) => end.receive(pool.take()?, 0x11)?,
        None => end.receive((), 0x11)?,
    }
    end.send((), 0x20)?;
    end.ids(2);
    end.post(Request::send(&[0; 60]).id(0x21))?;
    end.flush(0x22)?;
    // SAFETY: no batch is open.
    let (snapshot, objects) = unsafe { lab.worker.snapshot() }?;
    Ok((snapshot.to_bytes(), objects))
}

fn words(bytes: &[u8]) -> Vec<u64> {
    bytes
        .as_chunks()
        .0
        .iter()
        .copied()
        .map(u64::from_le_bytes)
        .collect()
}

/// With a word changed, and the checksum made to match.
fn with_word(bytes: &[u8], index: usize, word: u64) -> Snapshot {
    let mut body = bytes[..bytes.len() - 8].to_vec();
    body[8 * index..][..8].copy_from_slice(&word.to_le_bytes());
    body.extend(twox_hash::XxHash3_64::oneshot(&body).to_le_bytes());
    Snapshot::from_bytes(&body).unwrap()
}

fn version_1_stays_as_it_is(lab: &Lab) -> Outcome {
    let (bytes, _objects) = sample(lab, None)?;
    let ring =
        |count: u64, stride: u64, recorded: u32| [ANY, count, stride, ANY, recorded.to_be().into()];
    let (pid, holds_nothing) = (std::process::id().into(), 6);
    #[rustfmt::skip]
    let expected: Vec<u64> = [
        &[u64::from_le_bytes(*b"m5w\x01\0\0\0\0"), pid, ANY, ANY, ANY, 1, 1, NONE, NONE][..],
        &[1], &[ANY, 256, 1, 1],
        &[1], &[ANY], &ring(16, 64, 2), &[ANY, ANY, 2, 0, 8, 15, 12, 0],
        &[1], &[NONE, 0, ANY], &ring(4, 16, 2), &[0, 0, 4, 1, 1, 1, 1],
        &[1], &[1, 0x11, holds_nothing],
        &[1], &[ANY; 6], &[ANY, 0, ANY], &ring(8, 64, 4), &[0, 4, 64, 1 << 30, 1, 0, 1, 0, 0, NONE, 1, 0, 1, 3, 0, 2],
        &[2], &[0x21, holds_nothing, 0, 2, 0, 0], &[0x22, holds_nothing, 6, 1, 1, 0],
        &[ANY],
    ]
    .concat();
    let mut found = words(&bytes);
    (found.iter_mut().zip(&expected))
        .filter(|(_, wanted)| **wanted == ANY)
        .for_each(|(word, _)| *word = ANY);
    assert_eq!(found, expected);
    Ok(())
}

fn changed_bytes_are_refused(lab: &Lab) -> Outcome {
    let (bytes, _objects) = sample(lab, None)?;
    assert_eq!(Snapshot::from_bytes(&bytes)?.to_bytes(), bytes);
    for at in 0..bytes.len() {
        let mut changed = bytes.clone();
        changed[at] ^= 0x10;
        assert!(
            Snapshot::from_bytes(&changed).is_err() && Snapshot::from_bytes(&bytes[..at]).is_err()
        );
    }
    assert_error(
        Snapshot::from_bytes(b"m5w\x02"),
        ErrorKind::Unsupported,
        &["version 2", "version 1"],
    );
    assert_error(
        Snapshot::from_bytes(&bytes[..100]),
        ErrorKind::InvalidInput,
        &["cut short"],
    );
    Ok(())
}

fn it_is_refused_where_its_pointers_mean_nothing(lab: &Lab) -> Outcome {
    const PROCESS: usize = 1;
    const INSTANCE: usize = 2;
    let (pool, kind) = (lab.pool(1, 64), ErrorKind::InvalidInput);
    let (bytes, mut objects) = sample(lab, Some(&pool))?;
    // SAFETY: only the true snapshot is restored.
    unsafe {
        assert_error(
            with_word(&bytes, PROCESS, 0).restore(),
            kind,
            &["another process"],
        );
        assert_error(
            with_word(&bytes, INSTANCE, 0).restore(),
            kind,
            &["another loaded copy"],
        );
        drop(Snapshot::from_bytes(&bytes)?.restore_with(&mut objects)?);
    }
    assert_all_returned(&pool);
    Ok(())
}
