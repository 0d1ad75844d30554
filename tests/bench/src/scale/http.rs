//! Just enough HTTP for servers that the benchmark itself has started.

use anyhow::{Context, Result, ensure};
use std::net::SocketAddr;
use std::time::Duration;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

/// Reads at least the head of a request or reply.
pub async fn read_head(stream: &mut TcpStream) -> Result<String> {
    let mut head = Vec::with_capacity(512);
    while !head.windows(4).any(|end| end == b"\r\n\r\n") {
        ensure!(stream.read_buf(&mut head).await? > 0, "the connection was closed");
    }
    Ok(String::from_utf8(head)?)
}

pub fn status(reply: &str) -> Result<u16> {
    Ok(reply.split(' ').nth(1).context("the reply is not HTTP")?.parse()?)
}

pub async fn get(address: SocketAddr, path: &str) -> Result<String> {
    let exchange = async {
        let mut stream = TcpStream::connect(address).await?;
        // Version 1.0 has no chunks: the body is all that follows the head.
        stream
            .write_all(format!("GET {path} HTTP/1.0\r\nhost: {address}\r\n\r\n").as_bytes())
            .await?;
        let mut reply = String::new();
        stream.read_to_string(&mut reply).await?;
        let (head, body) = reply.split_once("\r\n\r\n").context("the reply is not HTTP")?;
        ensure!(status(head)? == 200, "{body}");
        Ok(body.to_string())
    };
    let reply = tokio::time::timeout(Duration::from_secs(60), exchange).await;
    reply.map_err(Into::into).flatten().with_context(|| format!("cannot get {path}"))
}

/// The sum of a metric's series in Prometheus's text format.
pub fn metric(text: &str, name: &str) -> Result<f64> {
    let series = text.lines().filter_map(|line| line.strip_prefix(name));
    let values = series.filter(|rest| rest.starts_with([' ', '{']));
    let values = values.filter_map(|rest| rest.rsplit(' ').next()?.parse::<f64>().ok());
    values.reduce(|a, b| a + b).with_context(|| format!("there is no metric {name}"))
}
