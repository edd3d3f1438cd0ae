//! Prepared 8-byte writes, each patched and then fired.

use std::hint::black_box;
use std::mem::ManuallyDrop;

use anyhow::Result;
use mlx5_direct::transport::Reliable;
use mlx5_direct::{PostError, Prepared, QueuePair, Request, Trigger, op};

use super::site::{PATTERN, Site};
use crate::{Meter, ROUND};

type Order = Prepared<op::Write, 8>;

/// An order, and the trigger that was taken for it.
struct Ready<'a> {
    trigger: ManuallyDrop<Trigger<'a, Reliable>>,
    order: Order,
}

/// A queue pair has one trigger at a time, so a round of triggers takes as many queue pairs.
pub struct Desk {
    qps: Vec<QueuePair>,
    orders: Vec<Order>,
    site: Site,
}

#[inline(never)]
fn fire_in_turn(qp: &mut QueuePair, orders: &mut [Order], price: [u8; 8]) -> Result<(), PostError> {
    for order in orders {
        *order.payload_mut() = price;
        qp.fire(order)?;
    }
    Ok(())
}

#[inline(never)]
fn fire_triggers(round: &mut [Ready<'_>; ROUND], price: [u8; 8]) -> Result<(), PostError> {
    for Ready { trigger, order } in round {
        *order.payload_mut() = price;
        // SAFETY: a round is fired once.
        unsafe { ManuallyDrop::take(trigger) }.fire(order)?;
    }
    Ok(())
}

impl Desk {
    pub fn open(site: Site, count: usize) -> Result<Self> {
        let qps = (0..count).map(|_| -> Result<QueuePair> {
            let builder = site.worker.reliable(&site.sends).receive_depth(0);
            let mut qp = builder.send_depth(ROUND / count).build()?;
            qp.connect(&qp.endpoint())?;
            Ok(qp)
        });
        let orders = (0..ROUND).map(|id| {
            let write = Request::write(&[0; 8], site.target().offset(8 * id));
            write.id(id as u64).signaled().prepare()
        });
        Ok(Self {
            qps: qps.collect::<Result<_>>()?,
            orders: orders.collect(),
            site,
        })
    }

    fn finish(&mut self) -> Result<()> {
        self.orders
            .iter_mut()
            .for_each(|order| order.payload_mut().fill(0));
        self.site.complete_inline()?;
        self.site.check_written(8)
    }

    /// Measures from the decision to the doorbell: the triggers are taken beforehand.
    pub fn fire_triggers(&mut self, meter: &mut Meter) -> Result<()> {
        let ready = self.qps.iter_mut().zip(&self.orders).map(|(qp, order)| {
            Ok(Ready {
                trigger: ManuallyDrop::new(qp.trigger()?),
                order: order.clone(),
            })
        });
        let mut round: Vec<Ready<'_>> = ready.collect::<Result<_>>()?;
        let whole: &mut [Ready<'_>; ROUND] = round.as_mut_slice().try_into()?;
        meter.measure(|| fire_triggers(whole, black_box([PATTERN; 8])))?;
        drop(round);
        self.finish()
    }

    /// Measures all but the encoding.
    pub fn fire_in_turn(&mut self, meter: &mut Meter) -> Result<()> {
        meter.measure(|| {
            fire_in_turn(&mut self.qps[0], &mut self.orders, black_box([PATTERN; 8]))
        })?;
        self.finish()
    }
}
