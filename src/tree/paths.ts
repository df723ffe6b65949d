// Paths as text. Nothing here touches a filesystem.

/** `..` stays: only the kernel knows where it leads after a symlink. */
export function namesOf(path: string): string[] {
  return path.split("/").filter((name) => name !== "" && name !== ".");
}

export function absolutePath(path: string): string {
  return `/${namesOf(path.startsWith("/") ? path : `${process.cwd()}/${path}`).join("/")}`;
}

export function isAtOrBelow(path: string, directory: string): boolean {
  return directory === "/" || path === directory || path.startsWith(`${directory}/`);
}

/** Moves a path that is at or below `from` to the same place below `to`. */
export function rebase(path: string, from: string, to: string): string {
  return `/${namesOf(`${to}/${path.slice(from.length)}`).join("/")}`;
}
