//! Just enough HTTP and WebDriver to drive headless Chromium.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use plait_lab::{Host, Process, eventually};
use serde_json::{Value, json};

/// Sends a request whose first line and headers are `head`, and returns the status and the body.
pub fn http(address: &str, head: &str, body: &str) -> Result<(u16, String)> {
    let mut stream = TcpStream::connect(address)?;
    stream.write_all(format!("{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).as_bytes())?;
    let mut reader = BufReader::new(stream);
    let lines: Vec<_> = reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let length = lines.iter().find_map(|line| line.to_lowercase().strip_prefix("content-length:")?.trim().parse().ok());
    let status = lines.first().and_then(|line| line.split(' ').nth(1)).context("no answer")?.parse()?;
    Ok((status, std::io::read_to_string(reader.take(length.unwrap_or(0)))?))
}

pub struct Browser {
    address: String,
    session: String,
    _driver: Process,
}

impl Browser {
    pub fn start(profile: &Path) -> Result<Self> {
        Self::start_on(&Host::local("browser")?, profile)
    }

    /// The calling thread must be in the host's network.
    pub fn start_on(host: &Host, profile: &Path) -> Result<Self> {
        let mut driver = Command::new("chromedriver");
        driver.arg("--port=0");
        let driver = host.spawn(driver)?;
        let port = || Some(driver.stdout().split_once("successfully on port ")?.1.split_once('.')?.0.to_owned());
        eventually("chromedriver starts", || Ok(port().is_some()))?;
        let address = format!("127.0.0.1:{}", port().context("no port")?);

        let profile = format!("--user-data-dir={}", profile.display());
        let mut flags =
            vec!["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync", &profile];
        flags.extend(["--disable-background-networking", "--disable-component-update", "--window-size=1100,1300"]);
        flags.extend(["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]);
        flags.extend(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
        let mut browser = Self { address, session: String::new(), _driver: driver };
        let wanted = json!({ "capabilities": { "alwaysMatch": { "goog:chromeOptions": { "args": flags } } } });
        browser.session =
            format!("/{}", browser.call("POST", "", wanted)?["sessionId"].as_str().context("no session")?);
        Ok(browser)
    }

    pub fn open(&self, url: &str) -> Result<()> {
        self.call("POST", "/url", json!({ "url": url })).map(drop)
    }

    pub fn click(&self, selector: &str) -> Result<()> {
        eventually(selector, || self.click_once(selector).map(|()| true))
    }

    pub fn click_once(&self, selector: &str) -> Result<()> {
        self.on(selector, "POST", "click", json!({})).map(drop)
    }

    pub fn fill(&self, selector: &str, text: &str) -> Result<()> {
        self.on(selector, "POST", "clear", json!({}))?;
        self.on(selector, "POST", "value", json!({ "text": text })).map(drop)
    }

    /// Waits until an element's text holds `expected`.
    pub fn see(&self, selector: &str, expected: &str) -> Result<()> {
        eventually(&format!("{selector} says {expected:?}"), || {
            let text = self.on(selector, "GET", "text", Value::Null)?;
            ensure!(text.as_str().is_some_and(|text| text.contains(expected)), "it says {text}");
            Ok(true)
        })
    }

    pub fn property(&self, selector: &str, name: &str) -> Result<Value> {
        self.on(selector, "GET", &format!("property/{name}"), Value::Null)
    }

    pub fn evaluate(&self, expression: &str) -> Result<Value> {
        self.call("POST", "/execute/sync", json!({ "script": format!("return {expression}"), "args": [] }))
    }

    /// Checks that the page fits a phone's window and a wide one, and takes a picture of each.
    pub fn fits(&self, name: &str) -> Result<()> {
        for width in [380, 1100] {
            let size = json!({ "width": width, "height": 1100, "deviceScaleFactor": 1, "mobile": false });
            self.call(
                "POST",
                "/goog/cdp/execute",
                json!({ "cmd": "Emulation.setDeviceMetricsOverride", "params": size }),
            )?;
            let spill = self.evaluate("document.documentElement.scrollWidth - document.documentElement.clientWidth")?;
            ensure!(spill == 0, "{name} overflows a window of {width} by {spill}");
            self.screenshot(&format!("{name}-{width}"))?;
        }
        Ok(())
    }

    /// Saves a picture of the page, if PLAIT_SCREENSHOTS names a folder for it.
    pub fn screenshot(&self, name: &str) -> Result<()> {
        let Some(folder) = std::env::var_os("PLAIT_SCREENSHOTS") else { return Ok(()) };
        let png = BASE64_STANDARD.decode(self.call("GET", "/screenshot", Value::Null)?.as_str().unwrap_or_default())?;
        Ok(std::fs::write(Path::new(&folder).join(name).with_extension("png"), png)?)
    }

    fn on(&self, selector: &str, method: &str, action: &str, body: Value) -> Result<Value> {
        let found = self.call("POST", "/element", json!({ "using": "css selector", "value": selector }))?;
        let element = found.as_object().and_then(|found| found.values().next()?.as_str()).context("no element")?;
        self.call(method, &format!("/element/{element}/{action}"), body)
    }

    fn call(&self, method: &str, path: &str, body: Value) -> Result<Value> {
        let head = format!("{method} /session{}{path} HTTP/1.1\r\nHost: {}", self.session, self.address);
        let (status, answer) =
            http(&self.address, &head, &if body.is_null() { String::new() } else { body.to_string() })?;
        let mut answer: Value = serde_json::from_str(&answer)?;
        ensure!(status == 200, "{}", answer["value"]["message"]);
        Ok(answer["value"].take())
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        _ = self.call("DELETE", "", Value::Null);
    }
}
