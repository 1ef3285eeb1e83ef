# Keeps data.tables changing in place, wherever they lie.
#
# `:=` adds a column in spare room that `serialize` does not save. Without that room it silently changes a copy.
# So each table that is loaded is replaced by one with room, and a table that lay in several places becomes one again.
# A hook cannot see a table, but it does see the table's pointer to itself, which is the attribute `SELF`.

SELF <- ".internal.selfref"

is_table <- function(x) {
    pointer <- attr(x, SELF, TRUE)
    typeof(pointer) == "externalptr" && pointer_kind(pointer, NULL) == "mends" && isNamespaceLoaded("data.table")
}

# Until the request ends, the table has a name in place of its pointer. The pointer is no name, as R's copies share it.
name_table <- function(table, live) {
    tag <- new_holder()
    live[[tag]] <- c("table", address(table))
    at_end(data.table::setattr, table, SELF, attr(table, SELF, TRUE))
    data.table::setattr(table, SELF, tag)
}

loaded_tables <- new.env(parent = emptyenv())  # by those names

# Mends the tables in what was just loaded. `pointers` has the name of each one's pointer, or "" for none.
# `seen` has the environments that came from elsewhere.
mend_tables <- function(part, pointers, seen) {
    left <- utils::numhash(pointers)
    pending <- list()  # environments, which may form too long a chain for recursion

    with_room <- function(table, name) {
        if (!inherits(table, "data.table")) return(table)  # a tibble that was made from one keeps the pointer
        table <- tryCatch(data.table::setalloccol(table), error = function(malformed) table)
        if (nzchar(name)) loaded_tables[[name]] <- loaded_tables[[name]] %||% table else table
    }
    # Returns what is to take the value's place, or NULL.
    mend <- function(x) {
        if (!left) return()
        type <- typeof(x)
        if (type == "environment") {
            if (!is.null(seen[[x]]) || is_saved_by_name(x)) return()
            seen[[x]] <- TRUE
            pending[[length(pending) + 1L]] <<- x
        }
        if (type == "closure") mend(environment(x))
        name <- if (type == "list") pointers[[attr(x, SELF, TRUE)]]
        left <<- left - length(name)
        is_changed <- FALSE
        if (type == "list" && left) {
            inner <- lapply(unclass(x), mend)
            at <- which(!vapply(inner, is.null, NA))
            if (is_changed <- length(at) > 0L) x <- with_elements(x, at, inner[at])
            if (inherits(x, "hashtab")) {
                utils::maphash(x, function(key, value) if (!is.null(value <- mend(value))) x[[key]] <- value)
            }
        }
        for (key in names(attributes(x))) {
            if (!key %in% FIXED_ATTRIBUTES && !is.null(value <- mend(attr(x, key, TRUE)))) {
                attr(x, key) <- value
                is_changed <- TRUE
            }
        }
        if (!is.null(name)) with_room(x, name) else if (is_changed) x
    }

    mend(part)
    done <- 0L
    while (left && done < length(pending)) {
        env <- pending[[done <- done + 1L]]
        for (name in readable_names(env)) {
            after <- new_holder()
            after$value <- tryCatch(mend(.subset2(env, name)), stackOverflowError = function(error) NULL)
            if (!is.null(after$value)) rebind(env, name, after)
        }
        mend(parent.env(env))
    }
}
