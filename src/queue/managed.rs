//! What the connection manager needs of a queue pair.

use super::QueuePair;
use crate::error::Result;
use crate::verbs::{QpAttributes, QpState};

impl QueuePair {
    pub(crate) fn device_name(&self) -> &str {
        self.connection.qp.context().name()
    }

    pub(crate) fn shares_receives(&self) -> bool {
        self.receive.is_shared
    }

    pub(crate) fn traffic_class(&self) -> u8 {
        self.connection.identity.options.traffic_class
    }

    /// Every attribute that does not depend on a peer, unless it has one already.
    pub(crate) fn unconnected_settings(&self) -> Result<QpAttributes> {
        self.connection.check_unconnected()?;
        Ok(self.connection.settings(&self.connection.identity.options))
    }

    /// Connects with `settings` as they are. `described` names both ends.
    pub(crate) fn connect_as_agreed(
        &mut self,
        settings: &QpAttributes,
        described: String,
    ) -> Result<()> {
        if settings.pkey_index != Some(self.connection.identity.pkey_index) {
            self.connection.modify(&QpAttributes {
                pkey_index: settings.pkey_index,
                ..QpAttributes::to(QpState::Init)
            })?;
        }
        self.connection.advance(QpState::ReadyToReceive, settings)?;
        self.connection.advance(QpState::ReadyToSend, settings)?;
        self.core.route.replace(Some(described.into()));
        self.open_if_ready();
        Ok(())
    }
}
