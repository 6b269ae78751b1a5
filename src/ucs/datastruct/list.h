/*
 * A circular doubly linked list, whose links are embedded in their objects. The head is a link with
 * no object.
 */
#ifndef UCS_DATASTRUCT_LIST_H
#define UCS_DATASTRUCT_LIST_H

#include <ucs/sys/compiler_def.h>

typedef struct ucs_list_link {
    struct ucs_list_link *prev;
    struct ucs_list_link *next;
} ucs_list_link_t;

#define UCS_LIST_INITIALIZER(prev, next)                                                           \
    {                                                                                              \
        (prev), (next)                                                                             \
    }

/* Defines an empty list. */
#define UCS_LIST_HEAD(name) ucs_list_link_t name = UCS_LIST_INITIALIZER(&(name), &(name))

/* Makes `second` follow `first`. Every change to a list is a few of these. */
static inline void ucs_list_join(ucs_list_link_t *first, ucs_list_link_t *second)
{
    first->next = second;
    second->prev = first;
}

/* Makes an empty list. */
static inline void ucs_list_head_init(ucs_list_link_t *head)
{
    ucs_list_join(head, head);
}

/* Nonzero if the head is the only link. */
static inline int ucs_list_is_empty(const ucs_list_link_t *head)
{
    return head->next == head;
}

/* Adds `link`, which is on no list, behind `position`. */
static inline void ucs_list_insert_after(ucs_list_link_t *position, ucs_list_link_t *link)
{
    ucs_list_join(link, position->next);
    ucs_list_join(position, link);
}

/* Adds `link`, which is on no list, in front of `position`. */
static inline void ucs_list_insert_before(ucs_list_link_t *position, ucs_list_link_t *link)
{
    ucs_list_join(position->prev, link);
    ucs_list_join(link, position);
}

#define ucs_list_add_head ucs_list_insert_after
#define ucs_list_add_tail ucs_list_insert_before

/* Removes a link from its list. The link's own pointers are left as they were. */
static inline void ucs_list_del(ucs_list_link_t *link)
{
    ucs_list_join(link->prev, link->next);
}

/* Appends the members of `other`, whose head must be initialised again before further use. */
static inline void ucs_list_splice_tail(ucs_list_link_t *head, ucs_list_link_t *other)
{
    if (!ucs_list_is_empty(other)) {
        ucs_list_join(head->prev, other->next);
        ucs_list_join(other->prev, head);
    }
}

/* Counts the members, by walking the whole list. */
static inline unsigned long ucs_list_length(const ucs_list_link_t *head)
{
    const ucs_list_link_t *link;
    unsigned long count = 0;

    for (link = head->next; link != head; link = link->next) {
        count++;
    }
    return count;
}

/* Unlinks the first member of a list that is not empty. */
static inline ucs_list_link_t *ucs_list_pop(ucs_list_link_t *head)
{
    ucs_list_link_t *first = head->next;

    ucs_list_join(head, first->next);
    return first;
}

#define ucs_list_next(link, type, member)         ucs_container_of((link)->next, type, member)
#define ucs_list_prev(link, type, member)         ucs_container_of((link)->prev, type, member)
#define ucs_list_head                             ucs_list_next
#define ucs_list_tail                             ucs_list_prev
#define ucs_list_extract_head(head, type, member) ucs_container_of(ucs_list_pop(head), type, member)

/* The link of `item`, found by arithmetic: at the end of a walk `item` is not a real object. */
#define ucs_list_link_of(item, member)                                                             \
    ((ucs_list_link_t *)(void *)((char *)(item) + offsetof(__typeof__(*(item)), member)))

#define ucs_list_after(item, member)                                                               \
    ucs_list_next(ucs_list_link_of(item, member), __typeof__(*(item)), member)

#define ucs_list_for_each(item, head, member)                                                      \
    for ((item) = ucs_list_head(head, __typeof__(*(item)), member);                                \
         ucs_list_link_of(item, member) != (head); (item) = ucs_list_after(item, member))

/* The body may unlink and free `item`, but no other member. */
#define ucs_list_for_each_safe(item, following, head, member)                                      \
    for ((item) = ucs_list_head(head, __typeof__(*(item)), member);                                \
         ucs_list_link_of(item, member) != (head) &&                                               \
         ((following) = ucs_list_after(item, member), 1);                                          \
         (item) = (following))

#endif
