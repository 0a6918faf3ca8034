// SPDX-License-Identifier: Apache-2.0
// Keeps the page current. It changes only the nodes that differ, so focus, typed text,
// selections and open sections stay as they are.
"use strict";

const LEAST_WAIT_MS = 5000;
const LONGEST_WAIT_MS = 30000;
const live = document.getElementById("live");
const stale = document.getElementById("stale");
let shownAt = new Date();

function isSame(old, fresh) {
  return old.nodeName === fresh.nodeName && keyOf(old) === keyOf(fresh);
}

// What has a key is never reused for something else, such as another provider's form.
function keyOf(node) {
  if (node.nodeType !== Node.ELEMENT_NODE) return null;
  const name = ["data-key", "id", "action", "name"].find((n) => node.hasAttribute(n));
  if (name) return node.getAttribute(name);
  return node.matches("option") ? node.value : node.classList[0];
}

function update(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  const unused = [...old.childNodes];
  const children = [...fresh.childNodes].map((child) => {
    const index = unused.findIndex((each) => isSame(each, child));
    if (index < 0) return child;
    const [kept] = unused.splice(index, 1);
    update(kept, child);
    return kept;
  });
  unused.forEach((child) => child.remove());
  let place = old.firstChild;
  for (const child of children) {
    // A node that moves loses the focus, so the others move around it.
    if (child === place || child.contains(document.activeElement)) place = child.nextSibling;
    else old.insertBefore(child, place);
  }
}

async function refresh() {
  const reply = await fetch(location.origin + location.pathname + location.search, {
    headers: { Accept: "text/html" },
    signal: AbortSignal.timeout(LONGEST_WAIT_MS),
  });
  if (!reply.ok) {
    throw new Error(reply.status === 503 ? "its database is down" : `it answers ${reply.status}`);
  }
  const fresh = new DOMParser().parseFromString(await reply.text(), "text/html");
  document.title = fresh.title;
  update(document.querySelector("main"), fresh.querySelector("main"));
}

async function check() {
  let warning = "";
  try {
    await refresh();
    shownAt = new Date();
  } catch (error) {
    const cause = error.name === "Error" ? error.message : "it does not answer";
    warning = `The auditor is not working: ${cause}. This page is from ${shownAt.toLocaleString()}.`;
  }
  if (stale.textContent !== warning) stale.textContent = warning;
}

async function keepCurrent() {
  let wait = LEAST_WAIT_MS;
  while (document.querySelector("main[data-live]")) {
    live.parentElement.hidden = false;
    await new Promise((resolve) => {
      setTimeout(resolve, wait);
      document.onvisibilitychange = resolve;
    });
    const start = performance.now();
    if (live.checked && !document.hidden) await check();
    // A slow search must not keep the database busy.
    wait = Math.min(Math.max(LEAST_WAIT_MS, 10 * (performance.now() - start)), LONGEST_WAIT_MS);
  }
  live.parentElement.hidden = true;
}

keepCurrent();
