//! The unreliable connected transport (UC).

use crate::support::*;

on_both_paths!(sends_and_writes_arrive, a_reset_pair_connects_again);

fn pair(lab: &Lab) -> (End<'_, Unreliable>, End<'_, Unreliable>) {
    let end = || lab.end_on(lab.cq(256), Worker::unreliable, |qp| qp.max_gather(2));
    let (mut a, mut b) = (end(), end());
    connect(&mut a, &mut b);
    (a, b)
}

fn sends_and_writes_arrive(lab: &Lab) -> Outcome {
    let ((mut a, mut b), pool, region) = (pair(lab), lab.pool(6, 5000), lab.region(5008));
    let (data, remote) = (pattern(1, 5000), region.remote().start());
    assert_eq!(a.endpoint().kind, QpKind::Unreliable);
    (0..3).try_for_each(|id| b.receive(pool.take().unwrap(), id))?;
    let halves: BufferList = data
        .chunks(2500)
        .map(|half| pool.copy_of(half).unwrap())
        .collect();
    let mut batch = a.batch();
    batch.send_inline(b"inline")?;
    batch.post(Request::send(halves).immediate(1).id(1))?;
    batch.write_word(77, remote.offset(5000))?;
    batch.post(
        Request::write(pool.copy_of(&data)?, remote)
            .immediate(2)
            .id(2),
    )?;
    batch.ring();

    assert_eq!(*b.message(), *b"inline");
    let sent = b.done();
    assert_eq!(sent.immediate(), Some(1));
    assert_eq!(*sent.received().unwrap(), *data);
    let written = b.done();
    assert_eq!(
        (written.operation(), written.immediate()),
        (Operation::ReceiveWrite, Some(2))
    );
    assert_eq!(
        (bytes_at(&region, 0, 5000), word_at(&region, 625)),
        (data, 77)
    );
    assert_eq!(
        a.drain().iter().map(Completion::id).collect::<Vec<_>>(),
        [1, 2]
    );
    Ok(())
}

fn a_reset_pair_connects_again(lab: &Lab) -> Outcome {
    let (mut a, mut b) = pair(lab);
    lab.assert_carries(&mut a, &mut b);
    b.receive((), 9)?;
    assert!(a.reset()?.is_empty());
    assert_eq!(b.reset()?.len(), 1);
    connect(&mut a, &mut b);
    lab.assert_carries(&mut a, &mut b);
    Ok(())
}

mod soft {
    use mlx5_softnic::Faults;

    use super::*;

    on_both_paths!(
        a_message_that_finds_no_receive_is_lost_quietly on stepped(),
        a_lossy_link_delivers_whole_messages_in_order on roce(),
        a_failed_send_queue_goes_back_to_work_without_a_reset on stepped(),
    );

    fn a_message_that_finds_no_receive_is_lost_quietly(lab: &Lab) -> Outcome {
        let (mut a, mut b) = pair(lab);
        a.send(b"lost", 1)?;
        assert_eq!(a.done().id(), 1);
        lab.settle();
        lab.assert_carries(&mut a, &mut b);
        Ok(())
    }

    fn a_lossy_link_delivers_whole_messages_in_order(lab: &Lab) -> Outcome {
        let ((mut a, mut b), pool) = (pair(lab), lab.pool(5, 3000));
        lab.nic().set_faults(Faults::new(1).loss(0.2));
        let mut arrived = 0;
        for id in 0..200 {
            let outgoing = pool.copy_of(&pattern(id, 3000))?;
            b.fill_receives(&pool, 0);
            a.send(outgoing, id)?;
            assert_eq!(a.done().id(), id);
            lab.settle();
            for got in b.cq.poll() {
                assert!(*got?.received().unwrap() == *pattern(id, 3000));
                arrived += 1;
            }
        }
        assert!((50..200).contains(&arrived), "{arrived} arrived");
        Ok(())
    }

    fn a_failed_send_queue_goes_back_to_work_without_a_reset(lab: &Lab) -> Outcome {
        let (mut a, mut b) = pair(lab);
        let foreign = BufferPool::new(&ProtectionDomain::new(&lab.device)?, 1, 8)?;
        a.send(foreign.take_len(8)?, 1)?;
        a.send_inline(b"flushed")?;
        assert_eq!(
            [a.failed().status(), a.failed().status()],
            [Status::LocalProtection, Status::Flushed]
        );
        assert_eq!(a.state()?, QpState::SendError);
        lab.assert_carries(&mut b, &mut a);
        a.modify(&QpAttributes::to(QpState::ReadyToSend))?;
        a.send_inline(())?;
        assert!(a.drain().is_empty());
        lab.assert_carries(&mut a, &mut b);
        Ok(())
    }
}
