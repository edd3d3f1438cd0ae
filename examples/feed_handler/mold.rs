//! MoldUDP64: a session, a sequence number and a count, then messages that each begin with a length.

pub type Session = [u8; 10];

const END_OF_SESSION: u16 = 0xffff;

/// With no message it is a heartbeat, and `sequence` is that of the next message.
pub struct Packet<'a> {
    pub session: Session,
    pub sequence: u64,
    pub ends_session: bool,
    count: u16,
    blocks: &'a [u8],
}

fn take_message<'a>(blocks: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (len, rest) = blocks.split_first_chunk()?;
    let message;
    (message, *blocks) = rest.split_at_checked(u16::from_be_bytes(*len).into())?;
    Some(message)
}

impl<'a> Packet<'a> {
    /// `None` unless all of it is sound, so that no part of a damaged packet is acted on.
    pub fn parse(payload: &'a [u8]) -> Option<Self> {
        let (&session, rest) = payload.split_first_chunk()?;
        let (&sequence, rest) = rest.split_first_chunk()?;
        let (&count, blocks) = rest.split_first_chunk()?;
        let (sequence, count) = (u64::from_be_bytes(sequence), u16::from_be_bytes(count));
        let ends_session = count == END_OF_SESSION;
        let count = if ends_session { 0 } else { count };
        sequence.checked_add(count.into())?;
        let mut rest = blocks;
        for _ in 0..count {
            take_message(&mut rest)?;
        }
        rest.is_empty().then_some(Self {
            session,
            sequence,
            ends_session,
            count,
            blocks,
        })
    }

    /// The sequence number that follows its last message.
    pub fn end(&self) -> u64 {
        self.sequence + u64::from(self.count)
    }

    pub fn messages(&self) -> impl Iterator<Item = (u64, &'a [u8])> {
        let mut blocks = self.blocks;
        (self.sequence..self.end()).zip(std::iter::from_fn(move || take_message(&mut blocks)))
    }
}

fn header(session: Session, sequence: u64, count: u16) -> Vec<u8> {
    [&session[..], &sequence.to_be_bytes(), &count.to_be_bytes()].concat()
}

pub fn encode(session: Session, sequence: u64, messages: &[Vec<u8>]) -> Vec<u8> {
    let mut packet = header(session, sequence, messages.len() as u16);
    for message in messages {
        packet.extend((message.len() as u16).to_be_bytes());
        packet.extend(message);
    }
    packet
}

pub fn encode_end(session: Session, sequence: u64) -> Vec<u8> {
    header(session, sequence, END_OF_SESSION)
}
