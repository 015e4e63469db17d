//! A stand-in for a web service, on loopback.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

#[derive(Clone, Debug)]
pub struct Request {
    /// Such as `GET /path`.
    pub line: String,
    /// In lower case.
    pub headers: String,
    pub body: Vec<u8>,
}

pub struct Service {
    pub address: String,
    heard: Arc<Mutex<Vec<Request>>>,
}

impl Service {
    /// `answer` gives the status with any further header lines, and the body.
    pub fn start(answer: impl Fn(&Request) -> (String, Vec<u8>) + Send + 'static) -> Service {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let service = Service { address: format!("http://{}", listener.local_addr().unwrap()), heard: Arc::default() };
        let heard = service.heard.clone();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let Some(request) = read(&stream) else { continue };
                let (head, body) = answer(&request);
                let length = if head.contains("Content-Length") {
                    String::new()
                } else {
                    format!("\r\nContent-Length: {}", body.len())
                };
                let head = format!("HTTP/1.1 {head}{length}\r\nConnection: close\r\n\r\n");
                let body = if request.line.starts_with("HEAD") { &[][..] } else { &body };
                heard.lock().unwrap().push(request);
                let _ = stream.write_all(&[head.as_bytes(), body].concat());
            }
        });
        service
    }

    pub fn heard(&self) -> Vec<Request> {
        self.heard.lock().unwrap().clone()
    }
}

fn read(stream: &TcpStream) -> Option<Request> {
    let mut reader = BufReader::new(stream);
    let head: Vec<String> = reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let headers = head.get(1..)?.join("\n").to_lowercase();
    let length = headers.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    reader.read_exact(&mut body).ok()?;
    Some(Request { line: head[0].rsplit_once(' ')?.0.into(), headers, body })
}
