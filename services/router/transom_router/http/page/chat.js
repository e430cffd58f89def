// A conversation through /v1/chat/completions, with each answer's kv_report.

import { byId, call, element } from "./api.js";

let messages = [];
let running = null;
let scrollIsDue = false;

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const events = (rest + read.value).split("\n\n");
    rest = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      if (event.startsWith(":")) continue; // a keep-alive
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("the stream ended early");
}

function report({ usage, kv_report }) {
  const fields = { prompt_tokens: usage.prompt_tokens, ...kv_report };
  const entry = ([name, value]) => element("div", "", element("dt", "", name), element("dd", "", value ?? "none"));
  return element("dl", "report", ...Object.entries(fields).map(entry));
}

// Measuring lays the page out. Done for each token, it would leave a slow machine no time for Stop.
function follow(change) {
  if (!scrollIsDue) {
    const turns = byId("turns");
    const top = turns.scrollTop;
    const wasAtEnd = turns.scrollHeight - top - turns.clientHeight < 40;
    scrollIsDue = true;
    requestAnimationFrame(() => {
      scrollIsDue = false;
      if (wasAtEnd && turns.scrollTop >= top) turns.scrollTop = turns.scrollHeight;
    });
  }
  change();
}

async function ask(content, signal) {
  const [reasoning, text] = [new Text(), new Text()];
  const answer = element("div", "turn assistant", element("div", "reasoning", reasoning), element("div", "text", text));
  byId("turns").append(element("div", "turn user", content), answer);
  answer.scrollIntoView({ block: "nearest" });
  const [history, question] = [messages, { role: "user", content }];
  const body = JSON.stringify({ messages: [...history, question], stream: true, stream_options: { include_usage: true } });
  try {
    for await (const chunk of chunks(await call("v1/chat/completions", { method: "POST", body, signal }))) {
      follow(() => {
        const delta = chunk.choices[0]?.delta ?? {};
        reasoning.appendData(delta.reasoning_content ?? "");
        text.appendData(delta.content ?? "");
        if (chunk.kv_report) answer.append(report(chunk));
      });
    }
  } catch (error) {
    if (!signal.aborted) {
      follow(() => answer.append(element("div", "error", error.message)));
      byId("message").value ||= content; // to send again
      return;
    }
  }
  const reply = { role: "assistant", content: text.data };
  history.push(question, reasoning.data ? { ...reply, reasoning_content: reasoning.data } : reply);
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
}

byId("chat").addEventListener("submit", async (event) => {
  event.preventDefault();
  const content = byId("message").value;
  if (running || !content.trim()) return;
  byId("message").value = "";
  setRunning(new AbortController());
  await ask(content, running.signal);
  setRunning(null);
});

byId("message").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    byId("chat").requestSubmit();
  }
});

byId("stop").addEventListener("click", () => running?.abort());

byId("clear").addEventListener("click", () => {
  running?.abort();
  messages = [];
  byId("turns").replaceChildren();
});
