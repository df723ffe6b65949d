// Stands in for node:fs/promises. Each call takes a turn.
import { current } from "../edges/current.ts";
import { systemError } from "../edges/disk.ts";
import { parentOf, stateDir } from "../edges/kernel.ts";
import { constants, readFileSync } from "./fs.ts";

export { constants };

const later =
  (work) =>
  (...args) =>
    current.clock.call(() => work(...args), 1);

function needRoom(path: string): void {
  if (current.kernel.isStateFull && path.startsWith(stateDir))
    throw Object.assign(systemError("ENOSPC", "write"), { path });
}

function create(path: string) {
  const { kernel } = current;
  if (!kernel.directories.has(parentOf(path))) throw systemError("ENOENT", "open");
  const file = { text: "", ino: kernel.newId(), modifiedAt: current.clock.now };
  kernel.files.set(path, file);
  return file;
}

function statOf(path: string, file = current.kernel.files.get(path)) {
  if (!file && !current.kernel.directories.has(path)) throw systemError("ENOENT", "stat");
  const kinds = {
    isFile: () => file !== undefined,
    isDirectory: () => !file,
    isSymbolicLink: () => file?.isSymlink === true,
  };
  return {
    ...kinds,
    ino: file?.ino,
    size: file?.text.length,
    uid: 0,
    gid: 0,
    mode: 0o644,
    mtimeMs: file?.modifiedAt,
  };
}

export const readFile = later(readFileSync);
export const stat = later((path: string) => statOf(path));
export const lstat = later((path: string) => statOf(path));
export const lchown = later((path: string, uid: number, gid: number) => {
  const file = current.kernel.files.get(path);
  if (file?.isSymlink) Object.assign(file, { uid, gid });
  else current.fail("lchown is called on what is no symlink");
});
export const utimes = later(() => {});
export const rm = later((path: string) => void current.kernel.files.delete(path));

export const rmdir = later((path: string) => {
  if (current.kernel.mounts.has(path)) throw systemError("EBUSY", "rmdir");
  current.kernel.directories.delete(path);
});

export const mkdir = later((path: string) => {
  if (!current.kernel.directories.has(path)) needRoom(path);
  current.kernel.makeDirectory(path);
});

export const readdir = later((path: string) => {
  const { directories, files } = current.kernel;
  if (!directories.has(path)) throw systemError("ENOENT", "scandir");
  const inside = [...directories, ...files.keys()].filter((each) => each !== path && parentOf(each) === path);
  return inside.map((each) => each.slice(path.length + 1));
});

export const writeFile = later((path: string, text: string) => {
  const file = create(path);
  needRoom(path);
  file.text = `${text}`;
});

export const rename = later((from: string, to: string) => {
  const { files } = current.kernel;
  if (!files.has(from)) throw systemError("ENOENT", "rename");
  files.set(to, files.get(from));
  files.delete(from);
});

export const open = later((path: string, flags: string | number) => {
  let file = current.kernel.files.get(path);
  if (typeof flags === "string" ? flags.startsWith("w") : !file && flags & constants.O_CREAT)
    file = create(path);
  statOf(path);
  const append = later((text) => {
    needRoom(path);
    file.text += text;
  });
  const nothing = async () => {};
  return {
    fd: 3,
    stat: async () => statOf(path, file),
    readFile: async () => file.text,
    writeFile: append,
    appendFile: append,
    truncate: later((length: number) => void Object.assign(file, { text: file.text.slice(0, length) })),
    ...{ chown: nothing, chmod: nothing, sync: nothing, datasync: nothing, close: nothing },
  };
});
