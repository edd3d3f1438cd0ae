//! The shared state table.

use std::mem::offset_of;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::net::*;

on_both_paths!(
    a_part_changes_alone_and_a_newcomer_gets_the_whole_row,
    nodes_keep_in_step_by_their_rows,
);

#[derive(Clone, Copy, Debug, Default, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Progress {
    step: u32,
    errors: u32,
    load: f32,
}

fn a_part_changes_alone_and_a_newcomer_gets_the_whole_row(lab: &Lab) -> Outcome {
    let node = |rank| alone(Group::builder_with(small(lab)).row::<Progress>(), rank);
    let row = |step, errors, load| Progress { step, errors, load };
    let (mut a, mut b) = (node(A), node(B));
    introduce(&mut a, &mut b);
    assert_eq!((b.row(A), b.row(C)), (Some(Progress::default()), None));
    a.push(&row(1, 2, 0.5));
    let errors = offset_of!(Progress, errors);
    a.push_part(&row(9, 3, 9.0), errors..errors + 4)?;
    let expected = Some(row(1, 3, 0.5));
    assert_eq!(a.row(A), expected);
    b.wait_until(PATIENCE, |b| b.row(A) == expected)?;
    let (start, end, len) = (8, 13, 12);
    let error = MessageError::OutOfRange { start, end, len };
    assert_eq!(a.push_part(&row(0, 0, 0.0), start..end), Err(error));
    assert_eq!(b.wait_until(NOW, |_| false), Err(MessageError::TimedOut));

    // Another node of the same rank starts from nothing, though its versions are lower.
    b.push(&row(5, 5, 5.0));
    b.push(&row(6, 6, 6.0));
    a.wait_until(PATIENCE, |a| a.row(B) == Some(row(6, 6, 6.0)))?;
    a.remove_member(B);
    b = node(B);
    introduce(&mut a, &mut b);
    assert_eq!(a.row(B), Some(Progress::default()));
    b.push(&row(1, 1, 1.0));
    a.wait_until(PATIENCE, |a| a.row(B) == Some(row(1, 1, 1.0)))?;
    b.wait_until(PATIENCE, |b| b.row(A) == expected)?;
    Ok(())
}

fn nodes_keep_in_step_by_their_rows(lab: &Lab) -> Outcome {
    let options = small(lab);
    each_rank(
        3,
        || Group::builder_with(options.clone()).row::<u64>(),
        |mut group| {
            for step in 1..=30 {
                group.push(&step);
                group.wait_until(PATIENCE, |group| group.rows().all(|row| row.1 >= step))?;
                assert!(group.rows().all(|row| row.1 <= step + 1));
            }
            Ok(group.barrier(PATIENCE)?)
        },
    );
    Ok(())
}

mod soft {
    use mlx5_softnic::Faults;

    use super::*;

    on_both_paths!(no_row_is_torn_though_its_bytes_land_in_any_order on stepped());

    const WORDS: usize = 100;

    fn no_row_is_torn_though_its_bytes_land_in_any_order(lab: &Lab) -> Outcome {
        let options = || {
            Group::builder_with(small(lab))
                .region(128)
                .row::<[u64; WORDS]>()
        };
        let [mut a, mut b] = [A, B].map(|rank| alone(options(), rank));
        introduce(&mut a, &mut b);
        lab.nic().set_faults(Faults::new(1).scrambled_writes(1.0));

        // The fault is real: a plain write's last word is at times there before its first.
        let overtaken = (1..50u64).any(|round| {
            a.write(B, 0, &[round; 16], NOW).unwrap();
            let mut seen = false;
            while lab.nic().step() > 0 {
                seen |= word_at(b.region(), 15) > word_at(b.region(), 0);
            }
            seen
        });
        assert!(overtaken);

        let mut random = fastrand::Rng::with_seed(2);
        let (mut history, mut latest_seen, mut rows_seen) = (vec![[0; WORDS]], 0, 0);
        let mut look = |b: &Group<[u64; WORDS]>, history: &[[u64; WORDS]]| {
            let row = b.row(A).unwrap();
            let age = history[latest_seen..].iter().position(|it| *it == row);
            let age = age.expect("the row is torn, or older than the last");
            (latest_seen, rows_seen) = (latest_seen + age, rows_seen + usize::from(age > 0));
            (latest_seen + 1 == history.len()).then_some(rows_seen)
        };
        for version in 1..=300 {
            let start = random.usize(..WORDS) * usize::from(random.bool());
            let end = random.usize(start + 1..=WORDS);
            let mut row = history[history.len() - 1];
            row[start..end].fill(version);
            history.push(row);
            a.push_part(&[version; WORDS], 8 * start..8 * end)?;
            for _ in 0..random.usize(..16) {
                lab.nic().step();
                look(&b, &history);
                a.progress();
            }
        }
        let rows_seen = lab.until("the last row", || (a.progress(), look(&b, &history)).1);
        assert!(rows_seen > 30, "only {rows_seen} rows were seen");
        Ok(())
    }
}
