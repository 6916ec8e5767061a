// Where the page's data comes from: the server, or the snapshot that a report holds.
const about = JSON.parse($("data").content.textContent);
const snapshot = about.snapshot;
const total = about.spans.reduce((sum, [, start, stop]) => sum + stop - start, 0);

/** An episode's position is its number among all that are shown. */
function placeOf(position) {
  for (const [split, start, stop] of about.spans) {
    if (position < stop - start) return { split, index: start + position };
    position -= stop - start;
  }
}

function positionOf(wanted, index) {
  let first = 0;
  for (const [split, start, stop] of about.spans) {
    if (split === wanted && start <= index && index < stop) return first + index - start;
    first += stop - start;
  }
  return null;
}

function labelOf(position) {
  const { split, index } = placeOf(position);
  return about.spans.some(([other]) => other !== split) ? `${split} ${index}` : `${about.noun} ${index}`;
}

function addressOf(position, frame) {
  const { split, index } = placeOf(position);
  return `#${new URLSearchParams({ split, episode: index, ...(frame != null && { frame }) })}`;
}

const givenToken = new URLSearchParams(location.search).get("token");
// The token leaves the address, so that sharing that does not share the right to edit.
if (givenToken && remember("localStorage", "token", givenToken)) history.replaceState(null, "", `/${location.hash}`);
const STOPPED = "The viewer has stopped. Run `refold view` again, and this page goes on.";

async function ask(path, body) {
  const headers = { "X-Refold-Token": remember("localStorage", "token") ?? givenToken ?? "", "X-Refold-Subject": about.subject };
  let response;
  try {
    response = await fetch(path, body ? { method: "POST", headers, body: JSON.stringify(body) } : { headers });
  } catch {
    setAlert("server", STOPPED);
    throw Object.assign(new Error("The viewer does not answer."), { isPassing: true });
  }
  const error = response.ok ? null : (await response.json()).error;
  setAlert("server", response.status === 409 && error);
  if (response.ok) return response;
  // A change that is wrong in itself is refused for good. A full disk, or a lost token, may be put right.
  throw Object.assign(new Error(error), { isPassing: [403, 409, 507].includes(response.status) });
}

const askJson = async (path, body) => (await ask(path, body)).json();

function fromBase64(data) {
  const text = atob(data);
  const bytes = new Uint8Array(text.length);
  for (let position = 0; position < text.length; position++) bytes[position] = text.charCodeAt(position);
  return bytes.buffer;
}

const asBlob = (bytes) => new Blob([bytes], { type: "image/jpeg" });

const live = {
  has: () => true,
  episode: (position) => askJson(`/episode/${position}`),
  marks: (position) => askJson(`/marks/${position}`),
  async thumbnail(position) {
    const bytes = await (await ask(`/thumbnail/${position}`)).arrayBuffer();
    return bytes.byteLength ? URL.createObjectURL(asBlob(bytes)) : null;
  },
  /** For each frame `{jpeg}`, or else `{why}`. */
  async pictures(position, camera, start, count) {
    const data = await (await ask(`/frames/${position}/${camera}/${start}/${count}`)).arrayBuffer();
    let end = 4 + new DataView(data).getUint32(0, true);
    const entries = JSON.parse(new TextDecoder().decode(data.slice(4, end)));
    return entries.map((entry) => (typeof entry === "string" ? { why: entry } : { jpeg: data.slice(end, (end += entry)) }));
  },
};

const embedded = {
  has: (position) => position in snapshot.episodes,
  episode: async (position) => snapshot.episodes[position],
  marks: async (position) => snapshot.episodes[position].marks,
  thumbnail: async (position) => snapshot.episodes[position]?.thumbnail,
  async pictures(position, camera, frame) {
    const entry = snapshot.episodes[position].pictures[frame][camera];
    return [entry.startsWith("data:image/jpeg;base64,") ? { jpeg: fromBase64(entry.split(",")[1]) } : { why: entry }];
  },
};

const source = snapshot ? embedded : live;
