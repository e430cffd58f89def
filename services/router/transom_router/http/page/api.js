// What both halves of the page share. Whatever the server says is only ever added as text.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

export async function call(path, options) {
  const key = byId("key").value.trim();
  if (!/^[!-~]*$/.test(key)) throw new Error("an API key is printable ASCII without spaces");
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { headers, ...options }).catch(() => {
    throw new Error("the router does not answer");
  });
  if ([401, 403].includes(response.status)) byId("key-field").hidden = false;
  if (!response.ok) {
    const body = await response.json().catch(() => null);
    const message = body?.error?.message ?? `the router answered ${response.status}`;
    throw Object.assign(new Error(message), { status: response.status });
  }
  return response;
}
