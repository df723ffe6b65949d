// The mark on a root whose tree is not wholly tagged. It travels with the volume, and keeps every reader,
// with or without a daemon, from trusting the quota. It holds a version and the ID that was being given.

export const markFor = (projectId: number): string => `1:${projectId}`;

export function projectInMark(mark: string | undefined): number | undefined {
  const id = Number(/^1:([1-9]\d{0,9})$/.exec(mark ?? "")?.[1]);
  return id < 2 ** 31 ? id : undefined;
}
