//! The page, over plain HTTP and in Chromium.

use anyhow::{Context, Result};
use plait_lab::{Host, Process, Signal, eventually};

use crate::browser::{Browser, http};
use crate::{SCORE, Workdir, assert_says};

/// Returns the server, and the address that it printed.
fn serve(dir: &Workdir) -> Result<(Process, String)> {
    let server = Host::local("serve")?.spawn(dir.command("serve runs --listen 127.0.0.1:0"))?;
    eventually("serve prints its address", || Ok(server.stdout().ends_with('\n')))?;
    let url = server.stdout().trim().to_owned();
    Ok((server, url))
}

#[test]
fn nothing_runs_without_the_secret_the_right_host_and_the_right_origin() -> Result<()> {
    let dir = Workdir::new(SCORE)?;
    dir.run(0, "--only size=10 --only setup=card --repeat 1")?;
    let (server, url) = serve(&dir)?;
    let (address, token) = url.trim_start_matches("http://").split_once("/?").context("no secret")?;
    let hanging = SCORE.replace("test $0", "touch began; sleep 600; test $0");
    let form = url::form_urlencoded::Serializer::new(String::new())
        .extend_pairs([("do", "start"), ("plan", &hanging)])
        .finish();
    let start = |query: &str, headers: &str| {
        let head =
            format!("POST /compose?{query} HTTP/1.1\r\n{headers}\r\nContent-Type: application/x-www-form-urlencoded");
        http(address, &head, &form)
    };
    let get =
        |path: &str| http(address, &format!("GET {path} HTTP/1.1\r\nHost: {address}"), "").map(|(status, _)| status);

    let host = format!("Host: {address}");
    assert_eq!(start("token=wrong", &host)?.0, 403);
    assert_eq!(start(token, "Host: other.test")?.0, 403);
    assert_eq!(start(token, &format!("{host}\r\nOrigin: http://other.test"))?.0, 403);
    assert_eq!([get("/")?, get("/nowhere")?, get(&format!("/report?name=../out&{token}"))?], [403, 403, 400]);
    assert_eq!(dir.path("runs").read_dir()?.count(), 0);

    assert_eq!(start(token, &format!("{host}\r\nOrigin: http://{address}"))?.0, 303);
    eventually("the run begins", || Ok(dir.path("began").exists()))?;
    assert_says(&start(token, &host)?.1, "plan is still running");
    assert!(server.stop(Signal::TERM)?.success());
    assert!(dir.left_nothing_behind() && dir.path("runs/plan/report.html").exists());
    Ok(())
}

#[test]
#[ignore = "needs chromedriver"]
fn a_plan_is_composed_followed_stopped_resumed_and_compared_in_a_browser() -> Result<()> {
    let dir = Workdir::new("")?;
    let (_server, url) = serve(&dir)?;
    let browser = Browser::start(&dir.path("profile"))?;

    browser.open(&url)?;
    browser.click("nav a[href^='/compose']")?;
    browser.see("h1", "Compose")?;
    browser.fill("[name=plan]", "title = '<b>Mine</b>'\nrepeat = 2\nduration = '20ms'\n")?;
    browser.click("#check")?;
    browser.see("#message", "the plan has no [[test]]")?;
    browser.fill("[name=setup]", "tuned")?;
    browser.fill("[name=env]", "MODE=fast")?;
    browser.click("#add-setup")?;
    browser.see("#message", "Added")?;
    browser.click("#cipher summary")?;
    browser.click("[name='cipher.backend'][value=aws-lc]")?;
    browser.click("[name='cipher.backend'][value=ring]")?;
    browser.fill("[name='cipher.size']", "64, 16 kib")?;
    browser.click("[name='cipher.baseline'] option:nth-child(2)")?;
    browser.screenshot("compose")?;
    browser.click("button[value=cipher]")?;
    browser.see("[name=plan]", "size = [\"64\", \"16KiB\"]")?;
    browser.click("#check")?;
    browser.see("#message", "<b>Mine</b>: 4 cases")?;
    browser.click("#start")?;
    browser.click("#report")?;
    browser.see("h1", "<b>Mine</b>")?;
    browser.see("ul", "ring against aws-lc, in 2 cases")?;
    assert_eq!(browser.property("img", "naturalWidth")?, 960);
    browser.screenshot("report")?;

    browser.open(&url)?;
    browser.click("nav a[href^='/compose']")?;
    browser.see("h1", "Compose")?;
    browser
        .fill("[name=plan]", &SCORE.replace("test $0", "while test $0 = 20 -a ! -e go; do sleep 0.1; done; test $0"))?;
    browser.click("#start")?;
    browser.see("#counts", "2 done, 2 waiting")?;
    browser.screenshot("follow")?;
    // The page reloads itself while the run goes on, which can swallow a click.
    eventually("the run stops", || {
        _ = browser.click_once("#stop");
        Ok(browser.property("#state", "textContent")? != "Running.")
    })?;
    dir.write("go", "")?;
    browser.click("#resume")?;
    browser.see("#counts", "4 done")?;
    browser.see("#state", "Not running")?;

    dir.write("plan.toml", &SCORE.replace("GAIN = 3", "GAIN = 2"))?;
    dir.expect(0, "run plan.toml --out runs/slower")?;
    browser.open(&url)?;
    browser.click("[name=first] [value=plan]")?;
    browser.click("[name=second] [value=slower]")?;
    browser.screenshot("home")?;
    browser.click("#compare")?;
    browser.see("p", "better in 0, worse in 2")?;
    browser.screenshot("compare")
}
