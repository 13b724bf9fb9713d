// What was typed into the editor. It is kept in this tab, until its job is started or the user signs out.

export const randomKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

/**
 * The plain editor has one draft. One that starts from a job or a dataset has a draft for each visit, which Back and a
 * reload bring back, and another click on Clone does not.
 */
export function draftOf(user, query) {
  if (query.size && !history.state?.visit) history.replaceState({ visit: randomKey() }, "");
  const key = `paceline.draft ${user} ${query.size ? history.state.visit : ""}`;
  return {
    read: () => JSON.parse(sessionStorage.getItem(key)),
    write: (draft) => sessionStorage.setItem(key, JSON.stringify(draft)),
    drop: () => sessionStorage.removeItem(key),
  };
}
