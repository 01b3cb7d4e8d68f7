//! How much may be on its way to a peer (K7).
//!
//! While quinn has data that its congestion window holds back, it sends no acknowledgement either.
//! Two ranks that send to each other would then both stall until a timer fires. So CUBIC's window
//! is applied where bytes are handed to quinn, and quinn sends at once whatever it has.

use std::any::Any;
use std::sync::Arc;
use std::time::Instant;

use quinn_proto::congestion::{Controller, ControllerFactory, ControllerMetrics, CubicConfig};
use quinn_proto::{Connection, RttEstimator};

/// The most bytes that a peer has not acknowledged, and the most that a rank holds unread.
pub(super) const MAX_WINDOW: u32 = 1 << 20;

/// The first window, in datagrams.
const FIRST: u64 = 10;

/// The least window, in datagrams: the loss of one shows when three later ones have arrived.
const LEAST: u64 = 4;

/// The bytes that `connection` may have unacknowledged now.
pub(super) fn window(connection: &Connection) -> u64 {
    let congestion = connection.congestion_state().metrics().congestion_window;
    congestion.max(LEAST * u64::from(connection.current_mtu())).min(MAX_WINDOW.into())
}

/// Makes controllers that only give advice, through [`window`].
pub(super) struct Advisory;

impl ControllerFactory for Advisory {
    fn build(self: Arc<Self>, now: Instant, mtu: u16) -> Box<dyn Controller> {
        let mut cubic = CubicConfig::default();
        cubic.initial_window(FIRST * u64::from(mtu));
        Box::new(Adviser(Arc::new(cubic).build(now, mtu)))
    }
}

struct Adviser(Box<dyn Controller>);

impl Controller for Adviser {
    fn on_ack(&mut self, now: Instant, sent: Instant, bytes: u64, _: bool, rtt: &RttEstimator) {
        // To quinn the application always seems to be the limit, which would keep the window from growing.
        let wide_enough = self.0.window() >= MAX_WINDOW.into();
        self.0.on_ack(now, sent, bytes, wide_enough, rtt);
    }

    fn on_congestion_event(&mut self, now: Instant, sent: Instant, persistent: bool, lost_bytes: u64) {
        self.0.on_congestion_event(now, sent, persistent, lost_bytes);
    }

    fn on_mtu_update(&mut self, mtu: u16) {
        self.0.on_mtu_update(mtu);
    }

    /// A window beyond 32 bits also turns quinn's pacing off.
    fn window(&self) -> u64 {
        u64::MAX >> 16
    }

    fn metrics(&self) -> ControllerMetrics {
        self.0.metrics()
    }

    fn clone_box(&self) -> Box<dyn Controller> {
        Box::new(Self(self.0.clone_box()))
    }

    fn initial_window(&self) -> u64 {
        self.window()
    }

    fn into_any(self: Box<Self>) -> Box<dyn Any> {
        self
    }
}
