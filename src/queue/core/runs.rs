//! Polling for a caller that stores whole completions, and so has a use for every field.
//!
//! In one loop for all kinds of CQE, each would pay for the fields of the others. So each usual kind has
//! a loop of its own, which goes on while the next CQE is of that kind.

use super::{CqCore, Report};

impl CqCore {
    /// Gives `each` up to `most` finished requests, whose `held` it then owns. It is inlined for each kind.
    #[inline(always)]
    pub fn fold_runs<S>(
        &self,
        most: usize,
        mut state: S,
        mut each: impl FnMut(S, &Report) -> S,
    ) -> S {
        let mut left = most;
        macro_rules! run {
            ($is_of_kind:ident, $take:ident) => {{
                let before = left;
                while let Some(next) = self.source.peek()
                    && next.cqe.$is_of_kind()
                    && let Some(report) = self.$take(&next)
                {
                    state = each(state, &report);
                    left -= 1;
                    if left == 0 {
                        return state;
                    }
                }
                left != before
            }};
        }
        while left > 0
            && let Some(first) = self.source.ring.glance()
        {
            let has_taken = if first.is_plain_send() {
                run!(is_plain_send, take_bare_send) || run!(is_plain_send, take_after_unsignalled)
            } else if first.is_short_message() {
                run!(is_short_message, take_short_message)
            } else {
                first.is_plain_receive() && run!(is_plain_receive, take_plain_receive)
            };
            if !has_taken {
                let Some(report) = self.take_unusual() else {
                    break;
                };
                state = each(state, &report);
                left -= 1;
            }
        }
        state
    }

    #[inline(never)]
    fn take_unusual(&self) -> Option<Report> {
        let plain = self.take_plain(&self.source.peek()?, |report| *report);
        plain.or_else(|| self.take_general())
    }
}
