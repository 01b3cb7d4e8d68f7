//! Standing between a rank and its transport, to watch its messages or to spoil them.

use std::sync::Arc;
use std::time::Duration;

use accl_protocol::Node;
use accl_protocol::header::Header;
use accl_protocol::links::{Hint, LinkError, Links, Taken};
use accl_transports::shm::Arena;
use accl_transports::{Symptom, Transport, Watch};

/// The methods of [`Links`] that move a message, each given the real `links`. By default they pass it on.
pub trait Interceptor: Send + Sized + 'static {
    /// In place of [`Links::send`].
    fn send(
        &mut self,
        links: &mut dyn Links,
        to: Node,
        header: &Header,
        payload: &[u8],
        hint: Hint,
    ) -> Result<Taken, LinkError> {
        links.send(to, header, payload, hint)
    }

    /// In place of [`Links::header`].
    fn header(&mut self, links: &mut dyn Links, from: Node) -> Result<Option<Header>, LinkError> {
        links.header(from)
    }

    /// In place of [`Links::consume`].
    fn consume(&mut self, links: &mut dyn Links, from: Node, len: usize) -> Result<(), LinkError> {
        links.consume(from, len)
    }

    /// In place of [`Links::read`].
    fn read(&mut self, links: &mut dyn Links, from: Node, into: &mut [u8]) -> Result<usize, LinkError> {
        links.read(from, into)
    }

    /// `inner` with this in front of it, for [`Listener::connect_through`](accl_peer::Listener::connect_through).
    fn wrap(self, inner: Box<dyn Transport>) -> Box<dyn Transport> {
        Box::new(Intercepted { interceptor: self, inner })
    }
}

struct Intercepted<I> {
    interceptor: I,
    inner: Box<dyn Transport>,
}

impl<I: Interceptor> Links for Intercepted<I> {
    fn send(&mut self, to: Node, header: &Header, payload: &[u8], hint: Hint) -> Result<Taken, LinkError> {
        self.interceptor.send(&mut *self.inner, to, header, payload, hint)
    }

    fn flush(&mut self, to: Node) -> Result<bool, LinkError> {
        self.inner.flush(to)
    }

    fn recall(&mut self, to: Node) {
        self.inner.recall(to);
    }

    fn header(&mut self, from: Node) -> Result<Option<Header>, LinkError> {
        self.interceptor.header(&mut *self.inner, from)
    }

    fn payload(&mut self, from: Node) -> Result<&[u8], LinkError> {
        self.inner.payload(from)
    }

    fn consume(&mut self, from: Node, len: usize) -> Result<(), LinkError> {
        self.interceptor.consume(&mut *self.inner, from, len)
    }

    fn read(&mut self, from: Node, into: &mut [u8]) -> Result<usize, LinkError> {
        self.interceptor.read(&mut *self.inner, from, into)
    }
}

impl<I: Interceptor> Transport for Intercepted<I> {
    fn progress(&mut self) {
        self.inner.progress();
    }

    fn watch(&mut self, reading: &dyn Fn(Node) -> bool, watch: &mut Watch) {
        self.inner.watch(reading, watch);
    }

    fn lossy(&self) -> bool {
        self.inner.lossy()
    }

    fn arena(&self) -> Option<Arc<Arena>> {
        self.inner.arena()
    }

    fn close(&mut self, limit: Duration) {
        self.inner.close(limit);
    }

    fn acknowledge(&mut self) {
        self.inner.acknowledge();
    }

    fn diagnose(&mut self, node: Node) -> Vec<Symptom> {
        self.inner.diagnose(node)
    }

    fn undelivered(&self) -> Option<(Node, LinkError)> {
        self.inner.undelivered()
    }
}
