// Keeps a page up to date while a run goes on. It changes nodes in place, so open lists and the focus stay.
function update(old, fresh) {
  if (old.nodeName !== fresh.nodeName || old.id !== fresh.id) return old.replaceWith(fresh);
  if (!old.attributes) return void (old.data !== fresh.data && (old.data = fresh.data));
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (name === "open") continue;
    fresh.hasAttribute(name) ? old.setAttribute(name, fresh.getAttribute(name)) : old.removeAttribute(name);
  }
  const [olds, news] = [[...old.childNodes], [...fresh.childNodes]];
  news.forEach((node, index) => (olds[index] ? update(olds[index], node) : old.append(node)));
  olds.slice(news.length).forEach((node) => node.remove());
}

(async () => {
  while (document.querySelector("#live[data-running]")) {
    await new Promise((wake) => setTimeout(wake, 2000));
    const text = await fetch(location.href).then((answer) => answer.text()).catch(() => "");
    const fresh = new DOMParser().parseFromString(text, "text/html").getElementById("live");
    document.getElementById("lost").hidden = fresh !== null;
    if (fresh) update(document.getElementById("live"), fresh);
  }
})();
