use std::io::{self, ErrorKind};

use plait_stream::open::{self, Purpose};
use plait_stream::{Backend, forward};
use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::JoinHandle;

/// A program's connection through both ends of a forward, on which it has already sent `early`.
async fn connect(target: Backend, early: &[u8]) -> (TcpStream, JoinHandle<io::Result<()>>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut program = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
    program.write_all(early).await.unwrap();
    let socket = listener.accept().await.unwrap().0;
    socket.readable().await.unwrap();
    let (mut near, mut far) = duplex(4096);
    let opener = async move {
        let mut client = forward::Client::new(socket)?;
        open::ask(&mut near, &Purpose::Service("db".into()), client.early()?).await.map_err(io::Error::other)?;
        client.carry(&mut near).await
    };
    let service = async move {
        open::read_request::<Purpose>(&mut far).await.map_err(io::Error::other)?;
        forward::serve(&mut far, &target).await
    };
    (program, tokio::spawn(async { tokio::try_join!(opener, service).map(drop) }))
}

async fn target() -> (Backend, TcpListener) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    (Backend::Name("localhost".into(), listener.local_addr().unwrap().port()), listener)
}

#[tokio::test]
async fn early_bytes_and_a_half_close_arrive_in_order() {
    let (target, listener) = target().await;
    let (mut program, task) = connect(target, b"early, ").await;
    let (mut server, mut heard, mut answer) = (listener.accept().await.unwrap().0, String::new(), String::new());
    program.write_all(b"late").await.unwrap();
    program.shutdown().await.unwrap();
    server.read_to_string(&mut heard).await.unwrap();
    server.write_all(b"answer").await.unwrap();
    drop(server);
    task.await.unwrap().unwrap();
    program.read_to_string(&mut answer).await.unwrap();
    assert_eq!((heard.as_str(), answer.as_str()), ("early, late", "answer"));
}

#[tokio::test]
async fn a_cut_reaches_both_programs_as_a_reset() {
    let (target, listener) = target().await;
    let (mut program, task) = connect(target, b"x").await;
    let mut server = listener.accept().await.unwrap().0;
    server.read_u8().await.unwrap();
    task.abort();
    assert_eq!(program.read_u8().await.unwrap_err().kind(), ErrorKind::ConnectionReset);
    assert_eq!(server.read_u8().await.unwrap_err().kind(), ErrorKind::ConnectionReset);
}

#[tokio::test]
async fn a_target_that_is_down_is_named_as_the_cause() {
    let closed = TcpSocket::new_v4().unwrap();
    closed.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let (mut program, task) = connect(Backend::Address(closed.local_addr().unwrap()), b"x").await;
    assert!(task.await.unwrap().unwrap_err().to_string().contains("target does not answer"));
    assert_eq!(program.read_u8().await.unwrap_err().kind(), ErrorKind::ConnectionReset);
}
