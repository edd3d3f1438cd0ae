//! A peer that breaks the protocol. Its frames are built here from docs/messages.md alone.

use fastrand::Rng;

use crate::net::*;

on_both_paths!(
    each_breach_closes_that_channel_alone,
    a_length_from_a_peer_allocates_nothing,
    a_bad_key_fails_the_receive,
    a_key_to_write_with_ends_with_its_transfer,
    random_frames_do_no_harm,
);
on_any_path!(a_bad_address_is_refused_by_name);

const EAGER: u8 = 0x20;
const CHUNK: u8 = 0x21;
const OFFER_GET: u8 = 0x30;
const OFFER_PUT: u8 = 0x31;
const OFFER_COPY: u8 = 0x32;
const ACCEPT_PUT: u8 = 0x40;
const ACCEPT_COPY: u8 = 0x41;
const GET_DONE: u8 = 0x42;
const PUT_DONE: u8 = 0x43;
const WITHDRAW: u8 = 0x45;
const CREDIT: u8 = 0x50;
const SIGNAL: u8 = 0x51;

fn address(fields: [u32; 6], endpoint: &Endpoint) -> Vec<u8> {
    let fields = fields.map(u32::to_le_bytes).concat();
    [b"m5c\x01", &fields[..], &endpoint.to_bytes().repeat(4)].concat()
}

const FAIR_FIELDS: [u32; 6] = [1, 256, 8, 8, 1 << 20, 1];

fn frame(code: u8, number: u64, body: &[u8]) -> Vec<u8> {
    [
        &[code, C.get() as u8, 0, 0],
        &number.to_le_bytes()[..],
        body,
    ]
    .concat()
}

fn control(code: u8, number: u64, len: u64, address: u64) -> Vec<u8> {
    frame(
        code,
        number,
        &[0, len, address, 0, 0].map(u64::to_le_bytes).concat(),
    )
}

/// A bare queue pair that B knows as C.
struct Rogue<'a> {
    end: End<'a>,
    pool: BufferPool,
}

impl<'a> Rogue<'a> {
    fn new(lab: &'a Lab, net: &mut Net) -> Self {
        net[B].remove_peer(C);
        let mut end = lab.end(|qp| qp.connect_options(impatient().timeout(14)));
        let (pool, theirs) = (lab.pool(48, 512), net[B].add_peer(C).unwrap());
        let endpoint = Endpoint::from_bytes(&theirs[28..][..Endpoint::BYTES]).unwrap();
        end.connect(&endpoint).unwrap();
        net[B]
            .connect(C, &address(FAIR_FIELDS, &end.endpoint()))
            .unwrap();
        (0..16).for_each(|id| end.receive(pool.take().unwrap(), id).unwrap());
        Self { end, pool }
    }

    fn say(&mut self, frame: &[u8]) {
        self.end.send(self.pool.copy_of(frame).unwrap(), 0).unwrap();
    }

    fn hear(&mut self, net: &mut Net) -> Buffer {
        let cq = &self.end.cq;
        net.until("a frame", |_| {
            cq.poll().find_map(|done| done.unwrap().received())
        })
    }
}

fn each_breach_closes_that_channel_alone(lab: &Lab) -> Outcome {
    let offer = |code| control(code, 0, 100, 0);
    let mut as_another = frame(0, 0, &[0; 16]);
    as_another[1] = A.get() as u8;
    let mut as_nobody = frame(0, 0, &[0; 16]);
    as_nobody[1..4].fill(0xff);
    let breaches: Vec<(Vec<Vec<u8>>, &str)> = vec![
        (vec![vec![]], "without a header"),
        (vec![as_another], "another's rank"),
        (vec![as_nobody], "another's rank"),
        (vec![frame(8, 0, &[0; 7])], "wrong length"),
        (vec![frame(17, 0, &[0; 16])], "wrong length"),
        (vec![frame(EAGER, 0, &[0; EAGER_LIMIT + 1])], "local "),
        (vec![control(0xee, 0, 0, 0)], "unknown kind"),
        (vec![control(SIGNAL, u64::MAX, 0, 0)], "unknown signal"),
        (vec![frame(EAGER, 0, &[1; 20]); 10], "more messages than"),
        (vec![control(CREDIT, 2, 0, 0)], "more credits"),
        (vec![control(CREDIT, u64::MAX, 0, 0)], "more credits"),
        (vec![control(CREDIT, 0, 1, 0)], "more credits"),
        (vec![control(OFFER_GET, 1, 0, 0)], "out of sequence"),
        (vec![control(OFFER_COPY, 0, u64::MAX, 0)], "no memory has"),
        (vec![control(OFFER_GET, 0, 100, u64::MAX)], "past the end"),
        (vec![control(ACCEPT_COPY, 1, 0, 0)], "no offer"),
        (vec![control(ACCEPT_PUT, 0, 0, 0)], "does not fit"),
        (
            vec![control(ACCEPT_COPY, 0, 0, 0), control(GET_DONE, 0, 0, 0)],
            "second answer",
        ),
        (vec![frame(CHUNK, 1 << 63, &[0; 8])], "no transfer"),
        (
            vec![offer(OFFER_PUT), frame(CHUNK, 0, &[0; 8])],
            "no transfer",
        ),
        (
            vec![offer(OFFER_COPY), frame(CHUNK, 0, &[0; 101])],
            "past the end",
        ),
        (
            vec![offer(OFFER_COPY), control(PUT_DONE, 0, 0, 0)],
            "not accepted",
        ),
        (vec![control(WITHDRAW, 0, 0, 0)], "cannot be withdrawn"),
    ];
    let mut net = Net::new(lab, 2);
    for (frames, phrase) in breaches {
        let mut rogue = Rogue::new(lab, &mut net);
        let sending = net[B].start_send(C, 0, pattern(0, 5000));
        let receiving = net[B].start_receive(C, vec![0u8; 100]);
        assert_eq!(rogue.hear(&mut net)[0], OFFER_GET);
        frames.iter().for_each(|frame| rogue.say(frame));
        let (rank, cause) = net.until(phrase, |net| net[B].next_lost());
        assert_says(&cause, &[phrase]);
        assert_eq!(
            sending.outcome(),
            Some(Err(MessageError::Lost { peer: rank, cause }))
        );
        assert!(rank == C && receiving.outcome().is_some());
        net.assert_carries(1000);
    }
    Ok(())
}

fn a_length_from_a_peer_allocates_nothing(lab: &Lab) -> Outcome {
    let mut net = Net::new(lab, 2);
    let mut rogue = Rogue::new(lab, &mut net);
    rogue.say(&control(OFFER_COPY, 0, 1 << 62, 0));
    rogue.say(&frame(2, 9, b"ok______________"));
    assert_eq!(net.probe(B, C).len, 1 << 62);
    let mut bytes = [0u8; 2];
    let error = net[B].receive(C, &mut bytes, NOW).unwrap_err();
    assert_says(&error, &["4611686018427387904 bytes", "only 2"]);
    net[B].discard(C).unwrap();
    assert_eq!(
        (net[B].receive(C, &mut bytes, PATIENCE)?.tag, &bytes),
        (9, b"ok")
    );
    Ok(())
}

fn a_bad_key_fails_the_receive(lab: &Lab) -> Outcome {
    let mut net = Net::new(lab, 2);
    let mut rogue = Rogue::new(lab, &mut net);
    rogue.say(&control(OFFER_GET, 0, 100, 4096));
    let (peer, cause) = (C, Loss::Failed(Status::RemoteAccess));
    let outcome = net[B].receive(C, &mut [0u8; 100], PATIENCE);
    assert_eq!(outcome, Err(MessageError::Lost { peer, cause }));
    net.assert_carries(5000);
    Ok(())
}

fn a_key_to_write_with_ends_with_its_transfer(lab: &Lab) -> Outcome {
    let mut net = Net::new(lab, 2);
    let mut rogue = Rogue::new(lab, &mut net);
    let block = net[B].allocate(4096)?;
    let receiving = net[B].start_receive(C, block);
    rogue.say(&control(OFFER_PUT, 0, 100, 0));
    let answer = rogue.hear(&mut net);
    assert_eq!(answer[0], ACCEPT_PUT);
    let place = RemoteAddress::new(
        Address::new(u64::from_le_bytes(answer[28..36].try_into()?)),
        RemoteKey::new(u32::from_le_bytes(answer[36..40].try_into()?)),
    );
    rogue.end.write(rogue.pool.copy_of(b"in time")?, place, 0)?;
    rogue.say(&control(PUT_DONE, 0, 0, 0));
    let (_, block) = net.finish(receiving);
    rogue
        .end
        .write(rogue.pool.copy_of(b"too late")?, place, 0)?;
    let failed = lab.until("a failure", || rogue.end.cq.poll().find_map(Result::err));
    assert_eq!(
        (failed.status(), &block[..8]),
        (Status::RemoteAccess, &b"in time\0"[..])
    );
    Ok(())
}

fn random_frames_do_no_harm(lab: &Lab) -> Outcome {
    let mut net = Net::new(lab, 2);
    let mut random = Rng::with_seed(1);
    for _ in 0..60 {
        let mut rogue = Rogue::new(lab, &mut net);
        net[B].set_protocol(random.choice(RENDEZVOUS));
        let sends = [0, 300].map(|len| net[B].start_send(C, 0, pattern(0, len)));
        let receives = [0, 300].map(|len| net[B].start_receive(C, vec![0u8; len]));
        rogue.say(&control(
            OFFER_GET + random.u8(..3),
            0,
            random.u64(..3) * 150,
            0,
        ));
        for _ in 0..8 {
            let mut odd = || [0, 0, 0, 1, 1, 2, 300, 1 << 63, u64::MAX][random.usize(..9)];
            let (number, len, address) = (odd(), odd(), odd());
            rogue.say(&match random.u8(..8) {
                0 => frame(CHUNK, number, &vec![7; random.usize(..200)]),
                1 => frame(random.u8(..18), number, &[7; 16]),
                2 => control(OFFER_GET + random.u8(..3), number, len, address),
                3 => control(CREDIT + random.u8(..2), number, len, address),
                _ => control(ACCEPT_PUT + random.u8(..6), number, len, address),
            });
        }
        rogue.say(&[]);
        assert_eq!(net.until("the end", |net| net[B].next_lost()).0, C);
        assert!(
            sends
                .iter()
                .chain(&receives)
                .all(|it| it.outcome().is_some())
        );
    }
    net.assert_carries(1000);
    Ok(())
}

fn a_bad_address_is_refused_by_name(lab: &Lab) -> Outcome {
    let mut messenger = small(lab).build()?;
    let good = messenger.add_peer(A)?;
    let mut refuses = |bytes: &[u8], phrases: &[&str]| {
        assert_error(messenger.connect(A, bytes), ErrorKind::PeerGarbled, phrases);
    };
    refuses(
        &[b"m5c\x02", &good[4..]].concat(),
        &["version 2", "version 1"],
    );
    refuses(b"GET / HTTP/1.1", &["not a channel address", "GET /"]);
    refuses(&good[..good.len() - 1], &["there are"]);
    refuses(
        &[&good[..28], &vec![0; good.len() - 28]].concat(),
        &["not an endpoint"],
    );
    let endpoint = Endpoint::from_bytes(&good[28..][..Endpoint::BYTES])?;
    for (index, value, name) in [
        (0, 1 << 24, "rank"),
        (1, 0, "eager limit"),
        (2, u32::MAX, "credits"),
        (3, 0, "copy window"),
        (4, 0, "largest request"),
        (5, 5, "rails"),
    ] {
        let mut fields = FAIR_FIELDS;
        fields[index] = value;
        refuses(&address(fields, &endpoint), &[name, &value.to_string()]);
    }
    messenger.connect(A, &good)?;
    messenger.send(A, 3, &(), NOW)?;
    assert_eq!(messenger.receive(A, &mut (), PATIENCE)?.tag, 3);
    Ok(())
}
