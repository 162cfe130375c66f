//! The page, over plain HTTP and in Chromium.

use std::sync::Arc;

use anyhow::{Context, Result};
use plait_lab::{Host, Process, Signal, eventually};

use crate::browser::{Browser, http};
use crate::{SCORE, Workdir, assert_says};

/// Returns the server, and the address that it printed.
pub fn serve(dir: &Workdir) -> Result<(Process, String)> {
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

/// A plan whose larger size waits for the file `go`.
pub fn gated() -> String {
    SCORE.replace("test $0", "while test $0 = 20 -a ! -e go; do touch began; sleep 0.1; done; test $0")
}

/// Asks for `path` as a link does, or as a form does if there is one.
pub fn ask(url: &str, path: &str, form: &[(&str, &str)]) -> Result<(u16, String)> {
    let (address, token) = url.trim_start_matches("http://").split_once("/?").context("no secret")?;
    let (method, joint) = (if form.is_empty() { "GET" } else { "POST" }, if path.contains('?') { '&' } else { '?' });
    let kind = "Content-Type: application/x-www-form-urlencoded";
    let head = format!("{method} {path}{joint}{token} HTTP/1.1\r\nHost: {address}\r\n{kind}");
    http(address, &head, &url::form_urlencoded::Serializer::new(String::new()).extend_pairs(form).finish())
}

#[test]
fn a_run_ends_with_its_server_however_that_ends() -> Result<()> {
    // The server would inherit an ignored HUP, as under nohup. It does not inherit a handler.
    signal_hook::flag::register_conditional_default(Signal::HUP.as_raw(), Arc::new(true.into()))?;
    for signal in [Signal::HUP, Signal::KILL] {
        let dir = Workdir::new("")?;
        let (server, url) = serve(&dir)?;
        ask(&url, "/compose", &[("do", "start"), ("plan", &gated())])?;
        eventually("the run begins", || Ok(dir.path("began").exists()))?;
        server.signal(signal)?;
        let stopped = eventually("the run stops", || Ok(dir.read("runs/plan/run.log").contains("Interrupted")));
        dir.write("go", "")?;
        stopped?;
    }
    Ok(())
}

#[test]
fn no_run_starts_beside_one_that_the_page_did_not_start() -> Result<()> {
    let dir = Workdir::new(&gated())?;
    let _run = Host::local("run")?.spawn(dir.command("run plan.toml --out runs/other"))?;
    eventually("the run begins", || Ok(dir.path("began").exists()))?;
    let (_server, url) = serve(&dir)?;
    assert_says(&ask(&url, "/compose", &[("do", "start"), ("plan", SCORE)])?.1, "other is still running");
    assert_says(&ask(&url, "/run?name=other", &[])?.1, "cannot be stopped here");
    Ok(())
}

#[test]
fn a_form_sent_twice_acts_once() -> Result<()> {
    let (dir, plan) = (Workdir::new("")?, gated());
    let (_server, url) = serve(&dir)?;
    let start = || ask(&url, "/compose", &[("do", "start"), ("form", "7"), ("plan", &plan)]).map(|(status, _)| status);
    let resume = || ask(&url, "/resume", &[("name", "plan")]).map(|(status, _)| status);
    assert_eq!([start()?, start()?], [303, 303]);
    eventually("the run begins", || Ok(dir.path("began").exists()))?;
    ask(&url, "/stop", &[("name", "plan")])?;
    eventually("the run stops", || Ok(ask(&url, "/", &[])?.1.contains("Stopped")))?;
    assert_eq!([start()?, resume()?, resume()?], [303, 303, 303]);
    assert_eq!(dir.path("runs").read_dir()?.count(), 1);
    Ok(())
}

#[test]
fn the_report_comes_from_the_database_and_damage_is_named() -> Result<()> {
    let dir = Workdir::new(SCORE)?;
    dir.expect(0, "run plan.toml --out runs/one")?;
    dir.write("runs/one/report.html", "stale")?;
    let (_server, url) = serve(&dir)?;
    assert_says(&ask(&url, "/report?name=one", &[])?.1, "4 done");
    let saved = ask(&url, "/report.html?name=one", &[])?.1;
    assert!(saved.contains("4 done") && !saved.contains("token="));
    dir.write("runs/one/results.sqlite", &"damaged ".repeat(100))?;
    assert_says(&ask(&url, "/run?name=one", &[])?.1, "file is not a database");
    assert_says(&ask(&url, "/", &[])?.1, "Unreadable");
    Ok(())
}

#[test]
fn a_copy_of_a_plan_keeps_what_the_command_line_changed() -> Result<()> {
    let dir = Workdir::new(&SCORE.replace("[[test]]", "[[test]]\nrepeat = 9"))?;
    dir.expect(0, "run plan.toml --out runs/one --repeat 1 --duration 30ms")?;
    let (_server, url) = serve(&dir)?;
    let page = ask(&url, "/compose?run=one", &[])?.1;
    assert_says(&page, "repeat = 1\n");
    assert_says(&page, "duration = &quot;30ms&quot;");
    assert!(!page.contains("repeat = 9"));
    Ok(())
}

#[test]
fn a_refused_form_hands_the_plan_back_but_not_the_secret() -> Result<()> {
    let dir = Workdir::new("")?;
    let (_server, url) = serve(&dir)?;
    let (start, secret) = url.split_once("token=").context("no secret")?;
    let (status, page) = ask(&format!("{start}token=old"), "/compose", &[("do", "start"), ("plan", "# </textarea>")])?;
    assert_says(&page, "# &lt;/textarea&gt;");
    assert!(status == 403 && !page.contains(secret));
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
    browser.fits("compose")?;
    browser.click("button[value=cipher]")?;
    browser.see("[name=plan]", "size = [\"64\", \"16KiB\"]")?;
    browser.click("#check")?;
    browser.see("#message", "<b>Mine</b>: 4 cases")?;
    browser.click("#start")?;
    browser.see("#state", "Finished")?;
    browser.click("#report")?;
    browser.see("h1", "<b>Mine</b>")?;
    browser.see("ul", "ring against aws-lc, in 2 cases")?;
    assert_eq!(browser.property("img", "naturalWidth")?, 960);
    browser.fits("report")?;

    browser.open(&url)?;
    browser.click("nav a[href^='/compose']")?;
    browser.see("h1", "Compose")?;
    browser.fill("[name=plan]", &gated())?;
    browser.click("#start")?;
    browser.see("#counts", "2 done, 2 waiting")?;
    browser.click("#stop")?;
    browser.see("#state", "Stopped")?;
    dir.write("go", "")?;
    browser.click("#resume")?;
    browser.see("#counts", "4 done")?;
    browser.see("#state", "Finished")?;

    dir.write("plan.toml", &SCORE.replace("GAIN = 3", "GAIN = 2"))?;
    dir.expect(0, "run plan.toml --out runs/slower")?;
    browser.open(&url)?;
    browser.click("[name=first] [value=plan]")?;
    browser.click("[name=second] [value=slower]")?;
    browser.fits("home")?;
    browser.click("#compare")?;
    browser.see("#summary", "better in 0, worse in 2")?;
    browser.fits("compare")
}
