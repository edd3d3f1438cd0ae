//! What a requester does with the verdict on a packet: complete, fail, or wait and try again.

use std::time::Duration;

use super::{
    Shared,
    cqe::Syndrome,
    keys::Access,
    qp::Qp,
    send_queue::{Pause, Setbacks},
    wqe::Task,
};
use crate::fabric::{MAX_PAYLOAD, Peer, Refusal, Response, Verdict};

const RETRY_FOREVER: u8 = 7;
/// How long a scrambled write stays half landed.
const HALF_LANDED: Duration = Duration::from_micros(50);

impl Qp {
    pub fn take_response(
        &mut self,
        shared: &mut Shared,
        peer: Peer,
        response: Response,
        data: Vec<u8>,
    ) {
        let flight = self.send.as_ref().map(|send| &send.flight);
        if !flight
            .is_some_and(|f| f.packets > 0 && f.ticket == response.ticket && f.peer == Some(peer))
        {
            return;
        }
        let outcome = match response.verdict {
            Verdict::Done => self.acknowledge(shared, data),
            Verdict::Dropped => return self.lose(shared),
            Verdict::NotReady { timer } => return self.wait_for_receive(shared, timer),
            Verdict::Again => {
                shared.work += 1;
                return self.set_back(shared, Some(HALF_LANDED));
            }
            Verdict::Refused(Refusal::InvalidRequest) => Err(Syndrome::RemoteInvalidRequest),
            Verdict::Refused(Refusal::Access) => Err(Syndrome::RemoteAccess),
            Verdict::Refused(Refusal::Operation) => Err(Syndrome::RemoteOperation),
        };
        match outcome {
            Ok(()) => shared.schedule.wake(self.number),
            Err(syndrome) => self.fail_send(shared, syndrome),
        }
    }

    /// Starts the transport timer, as the first packet in flight will never be acknowledged.
    pub fn lose(&mut self, shared: &mut Shared) {
        let timeout = self.attributes.timeout & 31;
        self.set_back(
            shared,
            (timeout > 0).then(|| Duration::from_nanos(4096 << timeout)),
        );
        let Some(send) = self.send.as_mut().filter(|_| timeout > 0) else {
            return;
        };
        shared.work += 1;
        send.setbacks.losses += 1;
        if send.setbacks.losses > self.attributes.retries & 7
            && let Some(work) = send.pending.front_mut()
        {
            work.failure = Some(Syndrome::RetryExceeded);
        }
    }

    fn wait_for_receive(&mut self, shared: &mut Shared, timer: u8) {
        let Some(send) = &mut self.send else { return };
        let allowed = self.attributes.rnr_retries & 7;
        if allowed != RETRY_FOREVER {
            shared.work += 1;
            send.setbacks.not_ready += 1;
            if send.setbacks.not_ready > allowed {
                return self.fail_send(shared, Syndrome::RnrRetryExceeded);
            }
        }
        self.set_back(shared, Some(rnr_delay(timer)));
    }

    fn set_back(&mut self, shared: &mut Shared, delay: Option<Duration>) {
        let Some(send) = &mut self.send else { return };
        if send.flight.packets > 0 {
            self.attributes.send_psn = send.flight.first_psn;
        }
        send.rewind();
        send.setbacks.probing = true;
        let deadline = delay.map(|delay| shared.clock.now + delay);
        send.setbacks.pause = deadline.map_or(Pause::Forever, Pause::Until);
        if let Some(deadline) = deadline {
            shared.schedule.wake_at(deadline, self.number);
        }
    }

    /// Holds the next packet back, for an injected fault.
    pub fn delay(&mut self, shared: &mut Shared, delay: Duration) {
        let Some(send) = &mut self.send else { return };
        let deadline = shared.clock.now + delay;
        (send.delayed, send.setbacks.pause) = (true, Pause::Until(deadline));
        shared.schedule.wake_at(deadline, self.number);
        shared.work += 1;
    }

    /// Takes the answer to the first packet in flight.
    fn acknowledge(&mut self, shared: &mut Shared, data: Vec<u8>) -> Result<(), Syndrome> {
        let (user, mtu) = (self.user(), self.mtu());
        let Some(send) = &mut self.send else {
            return Ok(());
        };
        let Some(work) = send.pending.front_mut() else {
            return Ok(());
        };
        let Task::Message(message) = &work.task else {
            return Ok(());
        };
        let length = (work.length - work.acknowledged).min(MAX_PAYLOAD);
        let fetches = message.operation.fetches();
        if data.len() != if fetches { length as usize } else { 0 } {
            return Err(Syndrome::BadResponse);
        }
        let list = message.scatter_list();
        let into_cqe = send.scatters
            && work.control.signalled
            && work.length <= shared.cqs.scatter_limit(send.cq);
        let landed = match (fetches, into_cqe) {
            (false, _) => Some(()),
            (true, false) => shared.keys.scatter(user, list, work.acknowledged, &data),
            (true, true) => shared
                .keys
                .pieces(user, list, 0, length, Access::LOCAL_WRITE)
                .map(|_| work.scattered = data),
        };
        landed.ok_or(Syndrome::LocalProtection)?;

        shared.work += 1;
        work.acknowledged += length;
        // An injected delay holds a later packet, and outlasts this answer.
        send.setbacks = Setbacks {
            pause: send.setbacks.pause,
            ..Setbacks::default()
        };
        let flight = &mut send.flight;
        flight.first_psn = flight.first_psn.after(length, mtu);
        flight.packets -= 1;
        flight.bytes -= length;
        flight.reads -= u32::from(fetches);
        if work.acknowledged == work.length {
            flight.whole -= 1;
            self.retire(shared, None);
        }
        Ok(())
    }
}

/// Codes 1 to 31 run from 0.01 ms to 491.52 ms, and code 0 comes after them.
fn rnr_delay(code: u8) -> Duration {
    let tens_of_microseconds = match code & 31 {
        0 => 1 << 16,
        1 => 1,
        code => (2 + u64::from(code & 1)) << (code / 2 - 1),
    };
    Duration::from_micros(10 * tens_of_microseconds)
}
