//! What the connection manager needs of a queue pair.

use super::QueuePair;
use crate::error::Result;
use crate::verbs::{QpAttributes, QpState};

impl QueuePair {
    pub(crate) fn device_name(&self) -> &str {
        self.core
            .send
            .cq
            .verbs()
            .map_or("no device", |cq| cq.context().name())
    }

    pub(crate) fn shares_receives(&self) -> bool {
        self.receive.is_shared()
    }

    pub(crate) fn traffic_class(&self) -> u8 {
        self.core
            .connection()
            .map_or(0, |connection| connection.identity.options.traffic_class)
    }

    /// Every attribute that does not depend on a peer, unless it has one already.
    pub(crate) fn unconnected_settings(&self) -> Result<QpAttributes> {
        let mut connection = self.core.connection()?;
        connection.prepare_to_connect()?;
        Ok(connection.settings(&connection.identity.options))
    }

    /// Connects with `settings` as they are. `described` names both ends.
    pub(crate) fn connect_as_agreed(
        &mut self,
        settings: &QpAttributes,
        described: String,
    ) -> Result<()> {
        let mut connection = self.core.connection()?;
        if settings.pkey_index != Some(connection.identity.pkey_index) {
            connection.modify(&QpAttributes {
                pkey_index: settings.pkey_index,
                ..QpAttributes::to(QpState::Init)
            })?;
        }
        connection.advance(QpState::ReadyToReceive, settings)?;
        connection.advance(QpState::ReadyToSend, settings)?;
        drop(connection);
        self.core.route.replace(Some(described.into()));
        self.core.follow_state();
        Ok(())
    }
}
