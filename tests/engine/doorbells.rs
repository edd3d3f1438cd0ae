//! What the device is shown: doorbell records, BlueFlame registers and the flags of a WQE.

mod soft {
    use std::ops::Range;

    use crate::support::*;

    on_both_paths!(
        the_record_alone_carries_a_send_whose_doorbell_was_lost on stepped(),
        flags_reach_the_wqe on stepped(),
    );
    on_direct_path!(
        queue_pairs_of_one_register_alternate_its_halves on stepped(),
        without_blueflame_a_doorbell_is_eight_bytes on stepped(),
        a_batch_rings_once_with_its_last_wqe on stepped(),
        workers_have_registers_of_their_own on stepped(),
    );
    on_any_path!(a_host_without_write_combining_still_carries_traffic on stepped().without_blueflame());

    const HALF: usize = 256;

    /// The bytes of the queue pair's UAR page that `post` changes.
    fn stores(
        lab: &Lab,
        qp: &mut QueuePair,
        post: impl FnOnce(&mut QueuePair),
    ) -> (Range<usize>, Vec<u8>) {
        let number = qp.number().get();
        lab.nic().clear_uar_page(number);
        post(qp);
        let page = lab.nic().uar_page(number).unwrap();
        let first = page.iter().position(|&byte| byte != 0).unwrap() / 8 * 8;
        let end = (page.iter().rposition(|&byte| byte != 0).unwrap() + 1).next_multiple_of(8);
        lab.settle();
        (first..end, page[first..end].to_vec())
    }

    fn the_record_alone_carries_a_send_whose_doorbell_was_lost(lab: &Lab) -> Outcome {
        let (mut a, mut b) = (
            lab.end_on(lab.cq(4), Worker::reliable, |qp| qp),
            lab.end(|qp| qp),
        );
        connect(&mut a, &mut b);
        let record = |end: &End<'_>| lab.nic().doorbell_record(end.number().get()).unwrap();
        b.receive((), 0)?;
        a.send((), 0)?;
        lab.nic().clear_uar_page(a.number().get());
        assert_eq!((record(&a), record(&b)), ([0, 1], [1, 0]));
        assert_eq!((a.done().id(), b.done().id()), (0, 0));
        // Several laps of a completion ring of 8.
        for id in 1..40 {
            b.receive((), id)?;
            a.send((), id)?;
            assert_eq!((a.done().id(), b.done().id()), (id, id));
        }
        assert_eq!((record(&a), record(&b)), ([0, 40], [40, 0]));
        Ok(())
    }

    fn flags_reach_the_wqe(lab: &Lab) -> Outcome {
        const FENCE: u8 = 0x80;
        const SOLICITED: u8 = 0x02;
        let (mut a, mut b) = lab.pair();
        (0..4).try_for_each(|id| b.receive((), id))?;
        lab.nic().set_recording(true);
        a.post(Request::send(()))?;
        a.post(Request::send(()).fence())?;
        a.post(Request::send(()).solicited())?;
        a.batch().post(Request::send(()).solicited().fence())?;
        b.ids(4);
        let wqes = lab.nic().take_send_wqes(a.number().get());
        let flags: Vec<u8> = wqes
            .iter()
            .map(|wqe| wqe[11] & (FENCE | SOLICITED))
            .collect();
        assert_eq!(flags, [0, FENCE, SOLICITED, FENCE | SOLICITED]);
        Ok(())
    }

    fn queue_pairs_of_one_register_alternate_its_halves(lab: &Lab) -> Outcome {
        let ((a, b), region) = (lab.pair(), lab.region(28));
        let (mut ends, mut starts) = ([a, b], Vec::new());
        for (side, round) in [0, 1, 0, 0, 1, 1, 0, 1].into_iter().zip(0..) {
            let data = pattern(round, 28);
            let post =
                |qp: &mut QueuePair| qp.write_inline(&data, region.remote().start()).unwrap();
            let (place, copy) = stores(lab, &mut ends[side], post);
            assert_eq!((place.len(), &copy[36..]), (64, &data[..]));
            assert_eq!(bytes_at(&region, 0, 28), data);
            starts.push(place.start);
        }
        assert!(
            starts.windows(2).all(|pair| pair[0] ^ pair[1] == HALF),
            "{starts:x?}"
        );
        Ok(())
    }

    fn without_blueflame_a_doorbell_is_eight_bytes(lab: &Lab) -> Outcome {
        let worker = lab.worker_on(&lab.device).blueflame(false).build()?;
        let (cq, region) = (worker.completion_queue(8)?, lab.region(8));
        let mut ends = [worker.reliable(&cq).build()?, worker.reliable(&cq).build()?];
        let [a, b] = &mut ends;
        connect(a, b);
        for value in 1..=4 {
            let post = |qp: &mut QueuePair| qp.write_word(value, region.remote().start()).unwrap();
            assert_eq!(stores(lab, &mut ends[value as usize % 2], post).0.len(), 8);
            assert_eq!(word_at(&region, 0), value);
        }
        Ok(())
    }

    fn a_batch_rings_once_with_its_last_wqe(lab: &Lab) -> Outcome {
        let ((mut a, _b), region) = (lab.pair(), lab.region(8));
        lab.nic().set_recording(true);
        let (_, doorbell) = stores(lab, &mut a, |qp| {
            let mut batch = qp.batch();
            for value in 1..=3 {
                batch.write_word(value, region.remote().start()).unwrap();
            }
        });
        let wqes = lab.nic().take_send_wqes(a.number().get());
        assert_eq!((wqes.len(), &doorbell[..]), (3, &wqes[2][..8]));
        Ok(())
    }

    /// Were the register shared, the second doorbell would overwrite the first.
    fn workers_have_registers_of_their_own(lab: &Lab) -> Outcome {
        let other = lab.worker_on(&lab.device).build()?;
        let (cq, region) = (other.completion_queue(8)?, lab.region(8));
        let (mut a, mut b) = (lab.end(|qp| qp), other.reliable(&cq).build()?);
        connect(&mut a, &mut b);
        let page = |qp: &QueuePair| lab.nic().uar_page(qp.number().get()).unwrap();
        a.write_word(u64::MAX, region.remote().start())?;
        let before = page(&a);
        b.write_word(1, region.remote().start())?;
        let kept = before
            .iter()
            .zip(page(&a))
            .all(|(&old, new)| old == 0 || old == new);
        assert!(kept && before.iter().any(|&byte| byte != 0));
        lab.settle();
        Ok(())
    }

    fn a_host_without_write_combining_still_carries_traffic(lab: &Lab) -> Outcome {
        // rdma-core 44 has no thread domain there; 65 gives one, on a register without BlueFlame.
        assert!(matches!(
            lab.worker.fallback_reason(),
            None | Some(FallbackReason::NoThreadDomain(_))
        ));
        let (mut a, mut b) = lab.pair();
        lab.assert_carries(&mut a, &mut b);
        lab.assert_carries(&mut b, &mut a);
        Ok(())
    }
}
