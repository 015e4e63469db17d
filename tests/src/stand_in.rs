//! A worker that speaks the protocol and computes nothing, and plans for it to run.

use anyhow::{Context, Result};
use prefixlab_core::digest::Digest;
use prefixlab_core::plan::{Node, Plan, json};
use prefixlab_core::spec::Input;
use prefixlab_proto::from_worker::Message;
use prefixlab_proto::to_worker::Message as Order;
use prefixlab_proto::*;
use std::time::Duration;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio_stream::wrappers::UnboundedReceiverStream;

/// The one artifact that every stand-in job gives as its output `out`.
const OUTPUT: &[u8] = b"output";

pub fn hello(name: &str) -> Hello {
    let offer = Offer {
        device: "Stand-in GPU".into(),
        memory_bytes: 8 << 30,
        threads: 1,
        precision: "bf16".into(),
        ..Offer::default()
    };
    Hello { protocol: PROTOCOL, name: name.into(), offer: Some(offer), ..Hello::default() }
}

pub fn node(job: &str, after: &[usize]) -> Node {
    let inputs = after.iter().map(|&node| (node.to_string(), Input::Output { node, name: "out".into() }));
    Node {
        job: job.into(),
        kind: "stand-in".into(),
        spec: job.into(),
        inputs: inputs.collect(),
        cost: 1.0,
        ..Node::default()
    }
}

pub fn independent(count: usize) -> Vec<Node> {
    (0..count).map(|index| node(&format!("job{index}"), &[])).collect()
}

pub async fn upload(client: &Client, bytes: &[u8]) -> Result<Digest> {
    client.upload(Digest::of(bytes), bytes, None).await.map(|()| Digest::of(bytes))
}

pub async fn submit(client: &Client, sweep: &str, nodes: Vec<Node>) -> Result<Revision> {
    submit_plan(client, &Plan { sweep: sweep.into(), nodes, ..Plan::default() }).await
}

pub async fn submit_plan(client: &Client, plan: &Plan) -> Result<Revision> {
    upload(client, OUTPUT).await?;
    let plan = upload(client, &json(plan)).await?;
    Ok(client
        .rpc()
        .submit(Submission { protocol: PROTOCOL, plan: plan.to_string(), ..Submission::default() })
        .await?
        .into_inner())
}

pub async fn status(client: &Client) -> Result<LabStatus> {
    Ok(client.rpc().status(SweepName::default()).await?.into_inner())
}

/// The first sweep's status, once it has ended.
pub async fn ended(client: &Client) -> Result<SweepStatus> {
    let poll = async {
        loop {
            match status(client).await.ok().and_then(|status| status.sweeps.into_iter().next()) {
                Some(sweep) if sweep.ended => return sweep,
                _ => tokio::time::sleep(Duration::from_millis(30)).await,
            }
        }
    };
    tokio::time::timeout(crate::PATIENCE, poll).await.context("the sweep did not end")
}

pub struct StandIn {
    line: UnboundedSender<FromWorker>,
    orders: tonic::Streaming<ToWorker>,
}

impl StandIn {
    pub async fn join(access: &Access, hello: Hello) -> Result<StandIn> {
        let (line, outgoing) = unbounded_channel();
        line.send(Message::Hello(hello).into())?;
        let orders =
            Client::connect(access).await?.rpc().work(UnboundedReceiverStream::new(outgoing)).await?.into_inner();
        let (heart, pause) = (line.downgrade(), access.lease() / 8);
        tokio::spawn(async move {
            while heart.upgrade().is_some_and(|line| line.send(Message::Heartbeat(Heartbeat::default()).into()).is_ok())
            {
                tokio::time::sleep(pause).await;
            }
        });
        Ok(StandIn { line, orders })
    }

    pub async fn order(&mut self) -> Result<Order> {
        let order = tokio::time::timeout(crate::PATIENCE, self.orders.message()).await.context("no order came")??;
        order.and_then(|order| order.message).context("the coordinator hung up")
    }

    pub async fn assignment(&mut self) -> Result<Assignment> {
        loop {
            if let Order::Assignment(assignment) = self.order().await? {
                return Ok(assignment);
            }
        }
    }

    pub async fn released(&mut self, attempt: u64) -> Result<()> {
        while self.order().await? != Order::Release(attempt) {}
        Ok(())
    }

    pub fn send(&self, message: Message) {
        let _ = self.line.send(message.into());
    }

    pub fn finish(&self, attempt: u64) {
        let outputs = [("out".into(), Digest::of(OUTPUT).to_string())].into();
        self.send(Message::Ended(Ended { attempt, outputs, ..Ended::default() }));
    }

    /// Finishes every job that it is given, each after `length`, until the connection ends.
    pub async fn work(mut self, length: Duration) {
        while let Ok(assignment) = self.assignment().await {
            if !length.is_zero() {
                tokio::time::sleep(length).await;
            }
            self.finish(assignment.attempt);
        }
    }
}
