import { namesOf } from "../config/pattern.ts";

export const tidyPath = (path: string): string => `/${namesOf(path).join("/")}`;

/** By spelling alone; both paths must be tidy. */
export const isAtOrBelow = (path: string, top: string): boolean =>
  path.startsWith(top) && (path.length === top.length || top === "/" || path[top.length] === "/");
