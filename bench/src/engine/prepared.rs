//! Prepared 8-byte writes, each patched and then fired.

use std::hint::black_box;

use anyhow::Result;
use mlx5_direct::transport::Reliable;
use mlx5_direct::{PostError, Prepared, QueuePair, Request, Trigger, op};

use super::site::{PATTERN, Site};
use crate::{Meter, ROUND};

type Order = Prepared<op::Write, 8>;

/// A queue pair has one trigger at a time, so there are as many as a round has orders.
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
fn fire_triggers(
    triggers: Vec<Trigger<'_, Reliable>>,
    orders: &mut [Order],
    price: [u8; 8],
) -> Result<(), PostError> {
    for (trigger, order) in triggers.into_iter().zip(orders) {
        *order.payload_mut() = price;
        trigger.fire(order)?;
    }
    Ok(())
}

impl Desk {
    pub fn open(site: Site) -> Result<Self> {
        let qps = (0..ROUND).map(|index| -> Result<QueuePair> {
            let depth = if index == 0 { ROUND } else { 4 };
            let builder = site.worker.reliable(&site.sends).receive_depth(0);
            let mut qp = builder.send_depth(depth).build()?;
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
        let triggers = self
            .qps
            .iter_mut()
            .map(QueuePair::trigger)
            .collect::<Result<_, _>>()?;
        meter.measure(|| fire_triggers(triggers, &mut self.orders, black_box([PATTERN; 8])))?;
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
