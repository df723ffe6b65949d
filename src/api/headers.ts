/** "DEV:INO" of the request's path as the client sees it. The daemon refuses if it sees another inode. */
export const inodeHeader = "volready-inode";

/** The header's value where the client sees nothing at the path. */
export const noInode = "none";
